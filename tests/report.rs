//! `afdo-live report`, in a terminal and in a browser, and the man page and completions.

mod support;

use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;
use support::recorder::Scratch;
use support::stream::{Loaded, add_samples, task, timer_stream};
use support::{CLANG, CLANG_FLAGS, Running, output, program, run};

const HOSTILE: &str = "</script><img src=x onerror=document.title='hit'>\"'&amp;\u{1b}[2J\u{202e}";

fn afdo_live() -> Command {
    Command::new(support::AFDO_LIVE)
}

/// Records a copy of a deeply recursive program over several rolls, and removes the copy.
fn recorded(binary: &std::path::Path, name: &str) -> Scratch {
    let scratch = Scratch::new();
    let copy = scratch.copy(binary, name);
    let target = Running::start(Command::new(&copy).args(["mutual", "600000"]));
    let recorder = scratch.attach(&target, "-F 4000 --call-graph dwarf,512");
    for samples in [300, 5000] {
        let least = scratch.try_summary().map_or(0, |summary| summary["samples"].as_u64().unwrap()) + samples;
        scratch.roll_until(&recorder.0, Signal::SIGUSR1, |summary| summary["samples"].as_u64() > Some(least));
    }
    drop(target);
    recorder.expect(0);
    std::fs::remove_file(copy).unwrap();
    scratch
}

/// Opens the folder's page in Chromium, and gives the value of a JavaScript expression there.
fn in_browser(scratch: &Scratch, expression: &str) -> Value {
    scratch.report("--html page.html");
    let page = std::fs::read_to_string(scratch.path("page.html")).unwrap();
    let probe = format!(
        "<script>const all = query => [...document.querySelectorAll(query)];
        onload = () => document.body.textContent = 'RESULT' + encodeURIComponent(JSON.stringify({expression})) + '<';</script>"
    );
    let page = scratch.write("probed.html", (page + &probe).as_bytes());
    let mut chromium = Command::new("chromium");
    // The sandbox does not start for root, and the browser has no business on the network.
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1300,900", "--dump-dom"]);
    chromium.args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]);
    let document =
        run(chromium.arg(format!("--user-data-dir={}", scratch.path("browser").display())).arg(page));
    let (encoded, _) =
        document.split_once("RESULT").and_then(|(_, rest)| rest.split_once("&lt;")).expect(&document);
    let mut pieces = encoded.split('%');
    let mut json = pieces.next().unwrap().as_bytes().to_vec();
    pieces.for_each(|piece| {
        json.extend([u8::from_str_radix(&piece[..2], 16).unwrap()].iter().chain(&piece.as_bytes()[2..]))
    });
    serde_json::from_slice(&json).unwrap()
}

#[test]
fn a_folder_explains_itself_without_its_binary() {
    let scratch = recorded(&program("stacks", CLANG, CLANG_FLAGS), "stacks");
    let text = scratch.report("");
    for wanted in [
        "stacks: good",
        "-fprofile-sample-use=",
        "stacks.c:",
        "resident",
        "Rolls",
        "Huge pages",
        "Reordering",
    ] {
        assert!(text.contains(wanted), "{wanted} is missing from:\n{text}");
    }
    assert!(text.lines().count() <= 50, "{text}");
    assert!(text.lines().all(|line| line.chars().count() <= 80 || line.contains("Use with")), "{text}");

    let page = in_browser(
        &scratch,
        "{verdict: all('.verdict')[0].textContent, source: all('td code').map(line => line.textContent),
          sampled: all('.pages .R').length, rolls: all('.trend .settled circle').length,
          joined: all('#flame a').filter(frame => frame.title.includes('joined')).map(frame => frame.textContent),
          loaded: performance.getEntriesByType('resource').length + all('[src], [href]').length,
          zoom: (frame => [frame.offsetWidth, (frame.click(), frame.offsetWidth), flame.offsetWidth])(
              all('#flame a').find(frame => frame.offsetWidth > 5 && frame.offsetWidth < 300))}",
    );
    assert_eq!((&page["verdict"], &page["loaded"]), (&"good".into(), &0.into()));
    let source = std::fs::read_to_string(support::project("tests/programs/stacks.c")).unwrap();
    assert!(
        page["source"][0].as_str().is_some_and(|line| !line.is_empty() && source.contains(line)),
        "{page}"
    );
    assert!(page["sampled"].as_u64() > Some(0) && page["rolls"].as_u64() > Some(1), "{page}");
    assert!(page["joined"].as_array().unwrap().contains(&"main".into()), "{page}");
    let [before, after, whole] = [0, 1, 2].map(|index| page["zoom"][index].as_i64().unwrap());
    assert!(before < 300 && (after - whole).abs() <= 1, "{page}");
}

#[test]
fn hostile_names_and_paths_stay_text() {
    let work = Scratch::new();
    let source = std::fs::read_to_string(support::project("tests/programs/stacks.c")).unwrap();
    let source = work.write("<b>\"x.c", source.replace(";\n", "; // </code><img src=x>\n").as_bytes());
    run(Command::new(CLANG).args(["-O2", "-g", "-o"]).arg(work.path("plain")).arg(source));
    let rename = format!("--prefix-symbols={HOSTILE}");
    run(Command::new("llvm-objcopy-22").arg(rename).args([work.path("plain"), work.path("renamed")]));
    let scratch = recorded(&work.path("renamed"), HOSTILE);

    let text = scratch.report("--all");
    assert!(text.contains("</script><img") && !text.contains(['\u{1b}', '\u{202e}']), "{text}");
    let page = in_browser(
        &scratch,
        "{injected: all('img, [onerror]').length + all('td b').length, scripts: all('script').length, title: document.title,
          shown: ['h2', '.path', '.function span', '#flame a', 'td code'].map(query => all(query).some(one => one.textContent.includes('<img src=x'))),
          tip: all('.pages i').some(cell => cell.title.includes(`'hit'>\"'&amp;`)),
          overflows: document.documentElement.scrollWidth > innerWidth}",
    );
    assert_eq!((&page["injected"], &page["scripts"]), (&0.into(), &2.into()), "{page}");
    assert_eq!((&page["shown"], &page["tip"]), (&[true; 5].into(), &true.into()), "{page}");
    assert!(page["title"] != "hit" && page["overflows"] == false, "{page}");
}

/// Converts made-up samples: 20 on each of `pages` pages of a function that fills hundreds.
fn spread_over(pages: u64) -> Scratch {
    let scratch = Scratch::new();
    let loaded = Loaded::new(&program("hugetext", CLANG, &["-g", "-fuse-ld=bfd", "-pie"]), 0x1000_0000);
    let mut stream = timer_stream();
    stream.mmap(task(7, 1), &loaded.mmap);
    add_samples(&mut stream, task(7, 2), loaded.at("hot_mid"), 100);
    for page in 0..pages {
        let address = afdo_live::address::RuntimeAddress(loaded.at("pad1").0 + 4096 * page);
        add_samples(&mut stream, task(7, 1000 + 20 * page), address, 20);
    }
    scratch.expect(0, "--input", &[&scratch.write("perf.data", &stream.0)]);
    scratch
}

#[test]
fn huge_pages_are_advised_only_for_code_that_outgrows_a_tlb() {
    let (small, large) = (spread_over(20), spread_over(500));
    assert!(small.report("").contains("Huge pages  Unlikely to help"));
    assert!(large.report("").contains("Huge pages  May help"));
    assert!(large.binary("hugetext").get("residency").is_none());
    assert_eq!(large.detail()["binaries"][0]["text"]["sampled_bytes"], 501 * 4096);
}

#[test]
fn reordering_is_advised_for_hot_functions_that_lie_apart() {
    let scratch = Scratch::new();
    let function =
        |n| format!("__attribute__((aligned(4096))) int f{n}(int x) {{\n return x * {n} + 1;\n}}\n");
    let source: String = (0..40).map(function).chain(["int main() {}".into()]).collect();
    run(Command::new("gcc")
        .args(["-g", "-o"])
        .arg(scratch.path("apart"))
        .arg(scratch.write("apart.c", source.as_bytes())));
    let (loaded, mut stream) = (Loaded::new(&scratch.path("apart"), 0x1000_0000), timer_stream());
    stream.mmap(task(7, 1), &loaded.mmap);
    (0..40).for_each(|n| add_samples(&mut stream, task(7, 2 + 10 * n), loaded.at(&format!("f{n}")), 10));
    scratch.expect(0, "--input", &[&scratch.write("perf.data", &stream.0)]);
    assert!(scratch.report("").contains("from 40 pages to 1."), "{}", scratch.report(""));
}

#[test]
fn a_huge_binary_makes_a_small_page_that_quotes_only_source_code() {
    let scratch = spread_over(500);
    let mut detail = scratch.detail();
    detail["binaries"][0]["text"]["regions"][0]["map"] = "Rra".repeat(100_000).into();
    let secret = scratch.write("secret", b"password\n");
    std::os::unix::fs::symlink(&secret, scratch.path("link.c")).unwrap();
    let line = |file| serde_json::json!({"file": file, "line": 1, "count": 1, "share": 0.5});
    detail["binaries"][0]["hottest"][0]["lines"] = [line(secret), line(scratch.path("link.c"))].into();
    scratch.write("out/report.json", detail.to_string().as_bytes());
    scratch.report("--html page.html");
    let page = std::fs::read_to_string(scratch.path("page.html")).unwrap();
    assert!(page.len() < 300_000 && page.contains("link.c:1") && !page.contains("password"));
}

#[test]
fn a_run_that_failed_is_explained_and_a_wrong_folder_is_refused() {
    let scratch = Scratch::new();
    let refusal = || {
        let done = output(afdo_live().arg("report").arg(scratch.path("out")));
        assert_eq!(done.status.code(), Some(1));
        String::from_utf8(done.stderr).unwrap()
    };
    assert!(refusal().contains("has no summary.json"));
    scratch.expect(1, "--input", &[&scratch.write("perf.data", &timer_stream().0)]);
    assert!(scratch.report("--html page.html").contains("no profile was written"));
    scratch.write("out/report.json", b"{\"binaries\": [");
    assert!(refusal().contains("report.json") && refusal().contains("damaged"));
}

#[test]
fn absurd_numbers_in_a_folder_do_no_harm() {
    fn set(value: &mut Value, to: u32) {
        match value {
            Value::Number(number) if number.is_u64() => *value = to.into(),
            Value::Array(all) => all.iter_mut().for_each(|value| set(value, to)),
            Value::Object(all) => all.values_mut().for_each(|value| set(value, to)),
            _ => {}
        }
    }
    let scratch = recorded(&program("stacks", CLANG, CLANG_FLAGS), "stacks");
    for number in [0, u32::MAX] {
        for (file, mut value) in
            [("out/summary.json", scratch.summary()), ("out/report.json", scratch.detail())]
        {
            set(&mut value, number);
            scratch.write(file, value.to_string().as_bytes());
        }
        assert!(scratch.report("--all --html page.html").contains("Hottest"));
    }
}

#[test]
fn the_man_page_has_every_option_and_the_shells_complete_them() {
    let scratch = Scratch::new();
    let generate = |what| scratch.write(what, run(afdo_live().args(["generate", what])).as_bytes());
    let manual =
        run(Command::new("groff").args(["-man", "-Tascii", "-P-cbou", "-ww", "-rHY=0"]).arg(generate("man")));
    assert!(!manual.contains("troff:") && manual.contains("afdo-live --pid 1234"), "{manual}");
    for task in [&[][..], &["merge"], &["report"]] {
        let help = run(afdo_live().args(task).arg("--help"));
        for option in help.lines().filter(|line| line.trim_start().starts_with("--")) {
            assert!(manual.contains(option.split_whitespace().next().unwrap()), "{option}");
        }
    }
    let bash = "source $0; COMP_WORDS=(afdo-live report --ht); COMP_CWORD=2;
        $(complete -p afdo-live | grep -o '_afdo[a-z_-]*') afdo-live --ht report; echo $COMPREPLY";
    assert_eq!(run(Command::new("bash").args(["-c", bash]).arg(generate("bash"))), "--html\n");
    let fish = "source $argv[1]; complete -C 'afdo-live report --ht'";
    assert!(run(Command::new("fish").args(["-N", "-c", fish]).arg(generate("fish"))).contains("--html"));
    run(Command::new("zsh").arg("-n").arg(generate("zsh")));
}
