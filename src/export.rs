//! From one binary's counts to the bytes of its profile files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{bail, ensure};
use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use crate::address::LinkAddress;
use crate::binary::Binary;
use crate::binary::dwarf::{DebugInfo, Function, Producer};
use crate::binary::elf::Elf;
use crate::binary::probes::Probes;
use crate::binary::search::Search;
use crate::binary::symbols::Symbols;
use crate::counts::{Counts, Method};
use crate::format::{Format, bolt, gcov, llvm_binary, llvm_text, order};
use crate::profile::branches::{self, Dropped};
use crate::profile::code::Code;
use crate::profile::dialect::Dialect;
use crate::profile::flow::Flow;
use crate::profile::hottest::{HotFunction, hottest};
use crate::profile::model::Profile;
use crate::profile::names::Names;
use crate::profile::sampled::Sampled;
use crate::profile::{advice, context, infer, lines, probes};

/// The release to write for when GCC did not build the binary. Releases 12 to 15 all accept its file.
const USUAL_GCC: u32 = 15;
/// Without `--format`, each compiler that built this share of the executed code gets a file.
const NOTABLE_SHARE: f64 = 0.1;

/// What to write.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The formats; if none, those of the compilers that built the sampled code.
    pub formats: Vec<Format>,
    /// The major release of GCC that will read the profile, if not the one that built the binary.
    pub gcc_version: Option<u32>,
    /// Write functions that share a name as `#file#name`, for openEuler's GCC.
    pub qualified_names: bool,
    /// Keep a function's counts apart by caller, in LLVM's formats.
    pub context_sensitive: bool,
    /// The event is misses, faults or the like, so its samples are written where they fell.
    pub occurrences: bool,
}

/// A compiler that reads profiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compiler {
    /// GCC, with its major release.
    Gcc(u32),
    /// Clang.
    Clang,
    /// Clang with pseudo probes, which the rebuild needs too.
    #[serde(rename = "clang-probes")]
    ClangWithProbes,
    /// The Rust compiler.
    Rustc,
}

/// The result of an export.
#[derive(Debug, Default)]
pub struct Export {
    /// Each file's format and bytes. None is empty, and none is [`Format::Folded`].
    pub files: Vec<(Format, Vec<u8>)>,
    /// What would make the profile better, each with its remedy.
    pub advice: Vec<String>,
    /// The compiler that built most of the executed code, if it is one that reads profiles.
    pub compiler: Option<Compiler>,
    /// The branch records that were left out.
    pub dropped: Dropped,
    /// The hottest functions, the hottest first. Empty without debug information.
    pub hottest: Vec<HotFunction>,
}

/// Turns counts of one binary into files. Keep it across rolls: it remembers the debug information it read.
pub struct Exporter {
    binary: Arc<Binary>,
    symbols: Symbols,
    /// The error says why there is none, and what to do about it.
    debug_info: Result<DebugInfo, String>,
}

impl Exporter {
    /// Finds the symbols and the debug information of `binary`. Fails only if it has neither.
    pub fn open(binary: Arc<Binary>, search: &Search) -> anyhow::Result<Self> {
        let symbols = Symbols::read(&binary, search);
        let debug_info = match DebugInfo::open(binary.clone(), search) {
            Err(error) if symbols.iter().len() == 0 => return Err(error),
            opened => opened.map_err(|error| format!("{error:#}")),
        };
        Ok(Self { binary, symbols, debug_info })
    }

    /// The binary.
    pub fn binary(&self) -> &Arc<Binary> {
        &self.binary
    }

    /// Its symbols.
    pub fn symbols(&self) -> &Symbols {
        &self.symbols
    }

    /// Its symbols, and its debug information if it has any.
    pub fn tables(&mut self) -> (&Symbols, Option<&mut DebugInfo>) {
        (&self.symbols, self.debug_info.as_mut().ok())
    }

    /// Builds the files that `options` ask for. A format that would be empty is left out, with advice; if
    /// that leaves none, the error gives the cause and the remedy. Traces come with the samples `beside` them.
    pub fn export(
        &mut self,
        counts: &Counts,
        method: Method,
        beside: Option<&Counts>,
        options: &Options,
    ) -> anyhow::Result<Export> {
        if options.formats == [Format::Folded] {
            return Ok(Export::default());
        }
        let only_for_compilers = options.formats.iter().all(|format| format.is_for_compilers());
        if let Err(cause) = &self.debug_info {
            ensure!(!only_for_compilers, "{cause}");
        }
        let untraced =
            beside.map(|samples| infer::untraced(counts, samples, &self.binary.elf, &self.symbols));
        let untraced = untraced.unwrap_or_default();
        let (functions, code, measured, dropped) = self.executions(counts, method, &untraced, options);
        let flow = measured.with(&untraced);
        let fault = self.debug_info.as_ref().ok().and_then(DebugInfo::fault);
        if let Some(fault) = fault {
            let nothing_left = functions.is_empty() && only_for_compilers;
            ensure!(!fault.interrupted && !nothing_left, "{}", fault.message);
        }
        let sampled = Sampled::new(&flow, &code, &self.symbols, &functions);
        let compilers = compilers(&sampled);
        let probes = self.probes(&code)?.filter(|probes| probes::cover_most(&sampled, probes));
        let mut files = Files {
            sampled: &sampled,
            probes: probes.as_ref(),
            counts,
            measured: &measured,
            untraced: &untraced,
            elf: &self.binary.elf,
            method,
            options,
            compilers: &compilers,
            llvm: None,
            advice: advice::on_recording(&dropped).into_iter().collect(),
        };

        let (mut written, mut failure) = (Vec::new(), None);
        for format in formats(options, &compilers) {
            match files.write(format) {
                Some(bytes) => written.push((format, bytes)),
                None => failure = Some(self.why_empty(&sampled, &dropped, format.is_for_compilers())),
            }
        }
        let mut advice = files.advice;
        if written.iter().any(|(format, _)| format.is_for_compilers()) {
            advice.extend(advice::on_build(&sampled, probes.is_some()));
        }
        advice.extend(fault.map(|fault| fault.message.clone()));
        match failure {
            Some(cause) if written.is_empty() && !options.formats.contains(&Format::Folded) => bail!(cause),
            _ => advice.extend(failure),
        }
        Ok(Export {
            files: written,
            advice,
            compiler: probes.as_ref().map(|_| Compiler::ClangWithProbes).or(compilers.first().copied()),
            dropped,
            hottest: hottest(&sampled),
        })
    }

    /// The functions that ran, their instructions, how often those ran, and the records that were left out.
    /// The first two also cover `untraced`.
    fn executions(
        &mut self,
        counts: &Counts,
        method: Method,
        untraced: &Flow,
        options: &Options,
    ) -> (Vec<Arc<Function>>, Code, Flow, Dropped) {
        let binary = self.binary.clone();
        if method == Method::Samples {
            let estimate = if options.occurrences { infer::as_sampled } else { infer::infer };
            let flow = estimate(counts, &binary.elf, &self.symbols);
            let (functions, code) = self.read(flow.addresses().collect());
            return (functions, code, flow, Dropped::default());
        }
        let link = |offset| binary.elf.link_address(offset);
        let ends = counts.runs.keys().flat_map(|run| [run.from, run.to]);
        let callers = counts.contexts.keys().filter(|_| options.context_sensitive).flatten().copied();
        let (functions, code) =
            self.read(ends.chain(callers).filter_map(link).chain(untraced.addresses()).collect());
        let (flow, dropped) = branches::flow(&counts.runs, counts.unit(), link, &code);
        (functions, code, flow, dropped)
    }

    /// The debug information and the instructions of the functions that hold `addresses`.
    fn read(&mut self, mut addresses: Vec<LinkAddress>) -> (Vec<Arc<Function>>, Code) {
        addresses.sort_unstable();
        addresses.dedup();
        let functions = self.debug_info.as_mut().map(|info| info.functions(&addresses)).unwrap_or_default();
        let mut symbols: Vec<_> = addresses.iter().filter_map(|&at| self.symbols.containing(at)).collect();
        symbols.dedup_by_key(|symbol| symbol.start);
        // A cold part may not have run, but its jumps back into its function start blocks there.
        let names: HashSet<_> = symbols.iter().map(|symbol| &*symbol.name).collect();
        let is_cold_part = |name: &str| name.strip_suffix(".cold").is_some_and(|hot| names.contains(hot));
        symbols.extend(self.symbols.iter().filter(|symbol| is_cold_part(&symbol.name)));
        let mut ranges: Vec<_> = symbols.iter().map(|symbol| symbol.start..symbol.end()).collect();
        ranges.extend(functions.iter().flat_map(|function| function.ranges.iter().cloned()));
        (functions, Code::read(&self.binary.elf, ranges))
    }

    /// The pseudo probes in `code`, if the binary or its debug file has any.
    fn probes(&self, code: &Code) -> anyhow::Result<Option<Probes>> {
        let files = [&self.binary].into_iter().chain(self.debug_info.as_ref().map(DebugInfo::file));
        let holder = files.map(|file| &file.elf).find(|elf| Probes::are_in(elf));
        let starts = code.extents().iter().map(|extent| extent.range.start);
        holder.map(|elf| Probes::read(elf, &self.symbols, starts)).transpose()
    }

    fn why_empty(&self, sampled: &Sampled, dropped: &Dropped, needs_lines: bool) -> String {
        match &self.debug_info {
            Err(cause) if needs_lines => cause.clone(),
            _ if dropped.share() > 0.5 => "its branch records do not fit its code; record all taken branches (-b or -j any), and check that this is the build that ran".into(),
            _ if sampled.flow.ranges.is_empty() && needs_lines => "no sample fell in a function that it describes; record for longer, and build all of it with -g".into(),
            _ if needs_lines => "the code that ran has no debug information; build all of it with -g".into(),
            _ => "no sample fell in a function with a symbol; record for longer, and do not strip the binary".into(),
        }
    }
}

/// The formats to write here: those asked for, or else those that `compilers` read.
fn formats(options: &Options, compilers: &[Compiler]) -> BTreeSet<Format> {
    let read_by =
        |compiler: &Compiler| if matches!(compiler, Compiler::Gcc(_)) { Format::Gcc } else { Format::Llvm };
    match (&options.formats[..], compilers) {
        ([], []) => [Format::Llvm].into(),
        ([], _) => compilers.iter().map(read_by).collect(),
        (asked, _) => asked.iter().copied().filter(|format| *format != Format::Folded).collect(),
    }
}

/// The compilers that built a notable share of the executed code, the largest share first.
fn compilers(sampled: &Sampled) -> Vec<Compiler> {
    let mut weights = BTreeMap::<Compiler, f64>::new();
    for (function, weight) in sampled.weighed() {
        let compiler = match function.producer {
            Producer::Gcc(release) => Compiler::Gcc(release),
            Producer::Clang => Compiler::Clang,
            Producer::Rustc => Compiler::Rustc,
            Producer::Other => continue,
        };
        *weights.entry(compiler).or_default() += weight as f64;
    }
    let least = NOTABLE_SHARE * weights.values().sum::<f64>();
    let mut weights: Vec<_> = weights.into_iter().filter(|(_, weight)| *weight >= least).collect();
    weights.sort_by(|a, b| b.1.total_cmp(&a.1));
    weights.into_iter().map(|(compiler, _)| compiler).collect()
}

/// Writes the files of one export.
struct Files<'a> {
    sampled: &'a Sampled<'a>,
    probes: Option<&'a Probes>,
    counts: &'a Counts,
    /// The two parts of the flow of `sampled`.
    measured: &'a Flow,
    untraced: &'a Flow,
    elf: &'a Elf,
    method: Method,
    options: &'a Options,
    compilers: &'a [Compiler],
    /// Built once for both of LLVM's formats.
    llvm: Option<Profile>,
    advice: Vec<String>,
}

impl Files<'_> {
    /// The bytes of `format`, unless they would hold no count.
    fn write(&mut self, format: Format) -> Option<Vec<u8>> {
        let bytes = match format {
            Format::Llvm => llvm_binary::write(self.llvm()?),
            Format::LlvmText => llvm_text::write(self.llvm()?),
            Format::Gcc => {
                let release = self.gcc_release();
                gcov::write(
                    Some(&self.by_line(Dialect::Gcc(release))).filter(|profile| !profile.is_empty())?,
                    release,
                )
            }
            Format::Bolt if self.method == Method::Samples => bolt::write_samples(self.sampled),
            // An estimate has no edges, and BOLT would move its blocks away as cold.
            Format::Bolt => {
                let Sampled { code, symbols, functions, .. } = *self.sampled;
                bolt::write_branches(&Sampled::new(self.measured, code, symbols, functions))
            }
            Format::Order => order::write(self.sampled),
            Format::Folded => return None,
        };
        (!bytes.is_empty()).then_some(bytes)
    }

    fn llvm(&mut self) -> Option<&Profile> {
        if self.llvm.is_none() {
            let flow_sensitive = self.sampled.symbols.named("__llvm_fs_discriminator__").is_some();
            let by_context = self.options.context_sensitive && !self.counts.contexts.is_empty();
            if self.options.context_sensitive && !by_context {
                self.advice.push("its profile is not context-sensitive, as that takes stacks together with branch records or traces; record with --context-sensitive and --trace, or with perf record -b -g".into());
            }
            self.llvm = Some(match self.probes {
                probes if by_context => {
                    context::build(self.sampled, self.counts, self.untraced, self.elf, probes, flow_sensitive)
                }
                Some(probes) => Profile { flow_sensitive, ..probes::build(self.sampled, probes) },
                None => self.by_line(Dialect::Llvm { flow_sensitive }),
            });
        }
        self.llvm.as_ref().filter(|profile| !profile.is_empty())
    }

    fn by_line(&mut self, dialect: Dialect) -> Profile {
        let names = Names::new(self.sampled, dialect, self.options.qualified_names);
        self.advice.extend(advice::on_names(&names, dialect));
        lines::build(self.sampled, dialect, &names)
    }

    fn gcc_release(&mut self) -> u32 {
        let built_by = self
            .compilers
            .iter()
            .find_map(|one| if let Compiler::Gcc(release) = one { Some(*release) } else { None });
        self.options.gcc_version.or(built_by).unwrap_or_else(|| {
            self.advice.push(format!("GCC did not build it, so its GCC profile is for release {USUAL_GCC}; --gcc-version chooses another"));
            USUAL_GCC
        })
    }
}
