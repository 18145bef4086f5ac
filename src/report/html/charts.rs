//! The page's pictures. Each has a bounded number of elements, however large the binary.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use indicatif::HumanCount;

use super::Escaped;
use crate::binary::demangle;
use crate::detail::flame::Flame;
use crate::detail::text::Text;
use crate::detail::trend::Roll;
use crate::report::{findings, percent, size};
use crate::verdict::SETTLED;

/// With more pages than this, a cell of the heat map stands for several.
const MAX_CELLS: usize = 1536;

/// The shades of a sampled cell.
const SHADES: f64 = 5.0;

pub fn heat_map(text: &Text, out: &mut dyn Write) -> fmt::Result {
    let all_pages: usize = text.regions.iter().map(|region| region.map.len()).sum();
    let per_cell = all_pages.div_ceil(MAX_CELLS).next_power_of_two();
    let cell_bytes = text.page_bytes.saturating_mul(per_cell as u64);
    let listed: BTreeMap<_, _> = text.pages.iter().map(|page| (page.offset, page)).collect();
    let within = |offset: u64| listed.range(offset..offset.saturating_add(cell_bytes)).map(|(_, page)| *page);
    let peak = text.pages.iter().map(|page| page.samples).max().unwrap_or(0);
    let columns = (all_pages / per_cell * 4).isqrt().next_multiple_of(8).clamp(32, 64);
    write!(out, "<h3>Text pages <small>{} a cell</small></h3>", size(cell_bytes))?;
    for region in &text.regions {
        if text.regions.len() > 1 {
            let kind = if region.moved { "moved" } else { "from the file" };
            write!(
                out,
                r#"<p class="note">{} at {:#x}, {kind}</p>"#,
                size(region.sizes.text_bytes),
                region.offset
            )?;
        }
        write!(out, r#"<div class="pages" style="--columns:{columns}">"#)?;
        for (index, states) in region.map.as_bytes().chunks(per_cell).enumerate() {
            let offset = region.offset.saturating_add(cell_bytes.saturating_mul(index as u64));
            let state = "HRSAhrs".bytes().find(|state| states.contains(state)).map_or('a', char::from);
            let hottest = within(offset).max_by_key(|page| page.samples).filter(|page| page.samples > 0);
            let shade = hottest.map_or(0.0, |page| (page.samples as f64).ln_1p() / (peak as f64).ln_1p());
            write!(out, r#"<i class="{state}"#)?;
            if state.is_uppercase() {
                write!(out, " s{}", (shade * SHADES).ceil().max(1.0))?;
            }
            write!(out, r#"" title="{offset:#x}: {}"#, findings::page_state(state))?;
            if let Some(page) = hottest {
                let samples = within(offset).map(|page| page.samples).fold(0, u64::saturating_add);
                write!(
                    out,
                    "; {} samples&#10;{}",
                    HumanCount(samples),
                    Escaped(&findings::hottest_on(page).join(", "))
                )?;
            }
            write!(out, r#""></i>"#)?;
        }
        writeln!(out, "</div>")?;
    }
    let cold = match text.pid {
        Some(_) => r#"<i class="a"></i>absent <i class="r"></i>resident <i class="h"></i>huge"#,
        None => r#"<i class="a"></i>not sampled"#,
    };
    let hot = r#"<i class="s1"></i><i class="s2"></i><i class="s3"></i><i class="s4"></i><i class="s5"></i>"#;
    writeln!(out, r#"<p class="legend">{cold} {hot}sampled, up to {} a page</p>"#, HumanCount(peak))
}

pub fn trend(rolls: &[Roll], out: &mut dyn Write) -> fmt::Result {
    let Some(last) = rolls.last() else { return Ok(()) };
    write!(out, "<h3>Across rolls <small>by samples so far</small></h3>")?;
    if rolls.len() == 1 {
        return writeln!(
            out,
            r#"<p class="note">One roll had samples. A shorter --interval shows the trend.</p>"#
        );
    }
    let x = |roll: &Roll| 36.0 + 434.0 * roll.samples as f64 / last.samples.max(1) as f64;
    let y = |percent: f64| 118.0 - 1.1 * percent;
    write!(
        out,
        r#"<svg class="trend" viewBox="0 0 480 136" role="img" aria-label="How settled each roll was">"#
    )?;
    for (level, class) in [(0.0, "grid"), (50.0, "grid"), (SETTLED, "goal")] {
        let y = y(level);
        write!(out, r#"<path class="{class}" d="M36 {y}H470"/><text x="30" y="{y}" dy="3">{level}%</text>"#)?;
    }
    write!(out, r#"<text x="470" y="133">{}</text><text x="40" y="133">0</text>"#, HumanCount(last.samples))?;
    let settled: Vec<_> = rolls.iter().map(|roll| (roll, roll.settled_percent)).collect();
    let moved = rolls.iter().filter_map(|roll| Some((roll, roll.moved_percent?))).collect();
    for (class, points) in [("settled", settled), ("moved", moved)] {
        write!(out, r#"<g class="{class}"><polyline points=""#)?;
        points.iter().try_for_each(|&(roll, value)| write!(out, "{:.1},{:.1} ", x(roll), y(value)))?;
        write!(out, r#""/>"#)?;
        for (roll, value) in points {
            let tip = format!("{value}% {class} at {} samples", HumanCount(roll.samples));
            write!(
                out,
                r#"<circle cx="{:.1}" cy="{:.1}" r="2.5"><title>{tip}</title></circle>"#,
                x(roll),
                y(value)
            )?;
        }
        write!(out, "</g>")?;
    }
    writeln!(
        out,
        r#"</svg><p class="legend"><i class="settled"></i>settled (good from {SETTLED}%) <i class="moved"></i>moved by the roll</p>"#
    )
}

pub fn flame_graph(flame: &Flame, out: &mut dyn Write) -> fmt::Result {
    let rows = flame.frames.iter().map(|frame| u64::from(frame.depth) + 1).max().unwrap_or(0);
    write!(
        out,
        r#"<p class="legend"><i class="seen"></i>in the sample <i class="joined"></i>joined from other samples<span>{}, callers above callees. Click a frame to zoom.</span></p><div class="scroll"><div id="flame" style="--rows:{rows}">"#,
        Escaped(&flame.event)
    )?;
    // Where the next frame of each depth starts.
    let mut starts = vec![0.0];
    for frame in &flame.frames {
        starts.truncate(frame.depth as usize + 1);
        let (depth, share) = (starts.len() - 1, f64::from(frame.share));
        let start = starts[depth];
        starts[depth] += share;
        starts.push(start);
        let name = demangle::plain(&frame.name);
        let joined = (frame.joined > 0.0).then(|| format!(", joined in {}", percent(frame.joined.into())));
        writeln!(
            out,
            r#"<a style="--d:{depth};--x:{start:.6};--w:{share:.6};--j:{:.0}%;--h:{}" title="{name}: {}{}">{name}</a>"#,
            100.0 * frame.joined,
            18 + crc32fast::hash(name.as_bytes()) % 28,
            percent(share),
            joined.unwrap_or_default(),
            name = Escaped(&name),
        )?;
    }
    writeln!(out, "</div></div>")
}
