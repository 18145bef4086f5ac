//! The report as one page. Every text from the folder passes through [`Escaped`], and none reaches the script.

mod charts;
mod source;

use std::fmt::{self, Display, Write};

use indicatif::HumanCount;

use self::source::Sources;
use super::{Report, file_name, findings, percent};
use crate::binary::demangle;
use crate::message::printable;
use crate::output::summary::BinarySummary;
use crate::profile::hottest::HotFunction;
use crate::verdict::Verdict;

/// The functions that are listed before the reader asks for more.
const FIRST_FUNCTIONS: usize = 10;

/// Text as HTML, for an element's content or a quoted attribute.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        printable(self.0).chars().try_for_each(|c| match c {
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '&' => f.write_str("&amp;"),
            '"' => f.write_str("&quot;"),
            '\'' => f.write_str("&#39;"),
            _ => f.write_char(c),
        })
    }
}

pub fn render(report: &Report) -> String {
    fmt::from_fn(|out| page(report, out)).to_string()
}

fn page(report: &Report, out: &mut dyn Write) -> fmt::Result {
    let summary = &report.summary;
    let first = summary.published().next().or(summary.binaries.first());
    let title = Escaped(first.map_or("No profile", |binary| &binary.name));
    write!(
        out,
        r#"<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}: afdo-live report</title>
<style>{}</style>
<header><h1>{title} <small>afdo-live report</small></h1><ul class="facts">"#,
        include_str!("page.css")
    )?;
    findings::on_recording(summary).iter().try_for_each(|fact| write!(out, "<li>{}", Escaped(fact)))?;
    writeln!(out, "</ul></header><main>")?;
    for message in summary.error.iter().chain(&summary.warnings) {
        writeln!(out, r#"<p class="advice">{}</p>"#, Escaped(&message.replace('\n', " ")))?;
    }
    let mut sources = Sources::default();
    for binary in &summary.binaries {
        self::binary(
            report,
            binary,
            first.is_some_and(|first| std::ptr::eq(first, binary)),
            &mut sources,
            out,
        )?;
    }
    writeln!(out, r#"<section class="card"><h2>Call stacks</h2>"#)?;
    match report.detail.flame.as_ref().filter(|flame| !flame.frames.is_empty()) {
        Some(flame) => charts::flame_graph(flame, out)?,
        None => {
            writeln!(out, r#"<p class="note">There are none. Record with --call-graph dwarf or fp.</p>"#)?
        }
    }
    writeln!(out, "</section></main><script>{}</script></html>", include_str!("page.js"))
}

fn binary(
    report: &Report,
    binary: &BinarySummary,
    open: bool,
    sources: &mut Sources,
    out: &mut dyn Write,
) -> fmt::Result {
    let settled = format!(", {:.1}% settled", binary.settled_percent);
    write!(
        out,
        r#"<details class="card binary"{}><summary><span class="verdict {verdict}">{verdict}</span><h2>{}</h2><span class="note">{} samples ({}), by {}{}</span></summary><p class="note path">{} {}</p>"#,
        if open { " open" } else { "" },
        Escaped(&binary.name),
        HumanCount(binary.samples),
        percent(report.share(binary)),
        binary.method,
        if binary.verdict > Verdict::Unusable { &settled } else { "" },
        Escaped(&binary.path),
        Escaped(binary.build_id.as_deref().unwrap_or_default()),
        verdict = binary.verdict,
    )?;
    binary
        .advice
        .iter()
        .try_for_each(|advice| writeln!(out, r#"<p class="advice">{}</p>"#, Escaped(advice)))?;
    write!(out, "<dl>")?;
    for flags in binary.flags(&report.folder) {
        writeln!(out, "<dt>Use with<dd><code>{}</code>", Escaped(&flags))?;
    }
    let detail = report.detail_of(binary);
    for (question, answer) in findings::on_binary(binary, detail) {
        writeln!(out, "<dt>{question}<dd>{}", Escaped(&answer))?;
    }
    write!(out, "</dl>")?;
    if let Some(detail) = detail {
        write!(out, r#"<div class="columns">"#)?;
        if !detail.hottest.is_empty() {
            write!(out, "<section><h3>Hottest functions <small>by share of executed code</small></h3>")?;
            functions(&detail.hottest, sources, out)?;
            write!(out, "</section>")?;
        }
        write!(out, "<section>")?;
        charts::heat_map(&detail.text, out)?;
        charts::trend(&detail.rolls, out)?;
        write!(out, "</section></div>")?;
    }
    writeln!(out, "</details>")
}

fn functions(hottest: &[HotFunction], sources: &mut Sources, out: &mut dyn Write) -> fmt::Result {
    for (rank, function) in hottest.iter().enumerate() {
        if rank == FIRST_FUNCTIONS {
            write!(out, r#"<details class="more"><summary>{} more</summary>"#, hottest.len() - rank)?;
        }
        write!(
            out,
            r#"<details class="function"{}><summary style="--bar:{}"><b>{}</b><span title="{name}">{name}</span></summary><table>"#,
            if rank == 0 { " open" } else { "" },
            percent(function.share / hottest[0].share),
            percent(function.share),
            name = Escaped(&demangle::plain(&function.name)),
        )?;
        for line in &function.lines {
            writeln!(
                out,
                r#"<tr><td>{}<td title="{}, count {}">{}:{}<td title="{source}"><code>{source}</code>"#,
                percent(line.share),
                Escaped(&line.file),
                line.count,
                Escaped(file_name(&line.file)),
                line.line,
                source = Escaped(&sources.line(&line.file, line.line).unwrap_or_default()),
            )?;
        }
        write!(out, "</table></details>")?;
    }
    out.write_str(if hottest.len() > FIRST_FUNCTIONS { "</details>" } else { "" })
}
