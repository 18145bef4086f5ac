//! The report as text, in 80 columns.

use indicatif::HumanCount;

use super::{Report, file_name, findings, percent, size};
use crate::binary::demangle;
use crate::detail::text::{PageDetail, Text};
use crate::message::printable;
use crate::output::summary::BinarySummary;
use crate::verdict::Verdict;

const WIDTH: usize = 80;
/// The columns before an answer.
const MARGIN: usize = 14;

/// How much is shown unless all is asked for.
const BINARIES: usize = 8;
const EXPLAINED: usize = 3;
const FUNCTIONS: usize = 5;
const PAGES: usize = 3;

/// After the first, a binary is explained only if it has this share of the samples.
const NOTABLE_SHARE: f64 = 0.1;

pub fn render(report: &Report, in_full: bool) -> String {
    let summary = &report.summary;
    let mut out = Lines { text: String::new(), in_full };
    out.wrapped("", 0, &findings::on_recording(summary).join(", "));
    summary.warnings.iter().for_each(|warning| out.answer("Warning", warning));
    summary.error.iter().for_each(|error| out.answer("Error", error));
    if summary.binaries.is_empty() {
        return out.text;
    }
    out.line("");
    let row = |[name, verdict, samples, method, settled, file]: [&str; 6]| {
        format!(
            "{:<22} {verdict:<8} {samples:>11} {method:<8} {settled:>7}  {}",
            cut(name, 22),
            cut(file, 18)
        )
    };
    out.line(&row(["Binary", "Verdict", "Samples", "Method", "Settled", "Profile"]));
    for binary in summary.binaries.iter().take(out.most(BINARIES)) {
        let settled = (binary.verdict > Verdict::Unusable).then(|| percent(binary.settled_percent / 100.0));
        let (verdict, samples) = (binary.verdict.to_string(), HumanCount(binary.samples).to_string());
        let (method, file) = (binary.method.to_string(), binary.files.first().map_or("-", |file| file));
        out.line(&row([&binary.name, &verdict, &samples, &method, settled.as_deref().unwrap_or("-"), file]));
    }
    if summary.binaries.len() > out.most(BINARIES) {
        out.line(&format!("and {} more, which --all shows", summary.binaries.len() - BINARIES));
    }
    let first = summary.published().next().unwrap_or(&summary.binaries[0]);
    let is_notable = |binary: &&BinarySummary| {
        in_full || std::ptr::eq(*binary, first) || report.share(binary) >= NOTABLE_SHARE
    };
    for binary in summary.binaries.iter().filter(is_notable).take(out.most(EXPLAINED)) {
        out.binary(report, binary);
    }
    out.text
}

struct Lines {
    text: String,
    in_full: bool,
}

impl Lines {
    fn most(&self, usual: usize) -> usize {
        if self.in_full { usize::MAX } else { usual }
    }

    fn binary(&mut self, report: &Report, binary: &BinarySummary) {
        self.line("");
        self.wrapped("", 0, &format!("{}: {}", binary.path, binary.verdict));
        binary.advice.iter().for_each(|advice| self.answer("Advice", advice));
        // Never wrapped, so that it can be copied.
        binary.flags(&report.folder).iter().for_each(|flags| self.labelled("Use with", flags));
        let detail = report.detail_of(binary);
        findings::on_binary(binary, detail)
            .iter()
            .for_each(|(question, answer)| self.answer(question, answer));
        let Some(detail) = detail else { return };
        let functions = detail.hottest.iter().take(self.most(FUNCTIONS)).map(|function| {
            let line = function.lines.first().map(|line| format!("{}:{}", file_name(&line.file), line.line));
            let name = cut(&demangle::plain(&function.name), 34);
            format!("{:>6}  {name:<34} {}", percent(function.share), cut(&line.unwrap_or_default(), 23))
        });
        self.list("Hottest", functions);
        self.regions(&detail.text);
        let mut pages: Vec<_> = detail.text.pages.iter().collect();
        if self.in_full {
            self.list("Pages", pages.into_iter().flat_map(page_in_full));
        } else {
            pages.sort_by_key(|page| std::cmp::Reverse(page.samples));
            self.list("Hot pages", pages.into_iter().take(PAGES).map(page_in_brief));
        }
    }

    fn regions(&mut self, text: &Text) {
        if text.pid.is_none() || text.regions.len() < 2 && !self.in_full {
            return;
        }
        let row = |offset: &str, kind: &str, cells: [String; 4], samples: &str| {
            format!("{offset:>9} {kind:<5} {} {samples:>9}", cells.map(|cell| format!("{cell:>9}")).join(" "))
        };
        let heading = row("offset", "", ["mapped", "resident", "huge", "sampled"].map(Into::into), "samples");
        let rows = text.regions.iter().take(self.most(BINARIES)).map(|region| {
            let all = region.sizes;
            let cells = [all.text_bytes, all.resident_bytes, all.huge_bytes, all.sampled_bytes].map(size);
            let kind = if region.moved { "moved" } else { "file" };
            row(&format!("{:#x}", region.offset), kind, cells, &region.samples.to_string())
        });
        self.list("Regions", [heading].into_iter().chain(rows));
    }

    fn list(&mut self, mut label: &str, rows: impl Iterator<Item = String>) {
        rows.for_each(|row| self.labelled(std::mem::take(&mut label), &cut(&row, WIDTH - MARGIN)));
    }

    fn labelled(&mut self, label: &str, text: &str) {
        self.line(&format!("  {label:<0$}{text}", MARGIN - 2));
    }

    fn answer(&mut self, question: &str, answer: &str) {
        self.wrapped(&format!("  {question}"), MARGIN, answer);
    }

    fn wrapped(&mut self, label: &str, margin: usize, text: &str) {
        let mut line = format!("{label:<margin$}");
        for word in text.split_whitespace() {
            let length = line.chars().count();
            if length > margin && length + word.chars().count() > WIDTH {
                self.line(&std::mem::replace(&mut line, " ".repeat(margin)));
            }
            line.extend([word, " "]);
        }
        self.line(&line);
    }

    fn line(&mut self, line: &str) {
        self.text.extend([&printable(line.trim_end()), "\n"]);
    }
}

fn page_heading(page: &PageDetail) -> String {
    format!("{:>#9x} {:>9}  {}", page.offset, page.samples, findings::page_state(page.state))
}

fn page_in_brief(page: &PageDetail) -> String {
    format!("{:>#9x} {:>9}  {}", page.offset, page.samples, findings::hottest_on(page).join(", "))
}

fn page_in_full(page: &PageDetail) -> Vec<String> {
    let mut rows = vec![page_heading(page)];
    if let Some(contents) = &page.contents {
        rows.extend(contents.functions.iter().map(|piece| {
            format!(
                "{:>9} {:>9}    {}",
                format!("+{:#x}", piece.start),
                piece.samples,
                demangle::plain(&piece.name)
            )
        }));
        let bytes =
            contents.gaps.iter().map(|gap| gap.end.saturating_sub(gap.start)).fold(0, u64::saturating_add);
        rows.extend((bytes > 0).then(|| format!("{:23}({bytes} bytes in gaps)", "")));
    }
    rows
}

/// `text` in at most `columns` characters.
fn cut(text: &str, columns: usize) -> String {
    match text.chars().nth(columns) {
        Some(_) => text.chars().take(columns - 1).chain(['…']).collect(),
        None => text.into(),
    }
}
