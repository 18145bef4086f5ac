//! Spells a C++ function's name as GNU's demangler would, from the entries of its scopes and its types.
//!
//! GCC leaves no symbol of an inlined function of internal linkage. With LTO, releases up to 15 look for it under
//! its demangled symbol, without parameters: `sort<int*, main::{lambda(int, int)#1}>`.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use foldhash::HashMap;
use gimli::{AttributeValue, UnitOffset};

use super::file::DwarfFile;
use super::producer::Producer;
use super::template_text::{self, angled};
use super::unit::{Entry, Landmarks, Unit, number};
use crate::binary::demangle;

/// How deeply scopes and types may nest. Damaged entries can form a loop.
const MAX_DEPTH: usize = 96;

/// How many entries may be read, and bytes written, for the names of one compiled unit.
const MAX_WORK: usize = 128 << 20;

/// An entry, by its file, the start of its unit, and its offset there.
type Key = (*const DwarfFile, u64, UnitOffset);

/// Where a type stands in the source: its line and column, and its entry for those that share them.
type Place = ([Option<u32>; 2], UnitOffset);

/// What has been spelled for one compiled unit, whose functions may come from many source units.
#[derive(Default)]
pub struct Spellings {
    /// Types and scopes. Its size counts as work.
    known: HashMap<Key, Option<Arc<str>>>,
    /// The structures without a name in each function, in order.
    unnamed: HashMap<Key, Arc<[Place]>>,
    work: usize,
}

/// The name of the function that `entry` declares, unless it holds something that cannot be spelled.
pub fn function(
    unit: &Unit,
    entry: &Entry,
    landmarks: &mut Landmarks,
    spellings: &mut Spellings,
) -> anyhow::Result<Option<Arc<str>>> {
    match (Speller { unit, landmarks, spellings, depth: 0 }).function(entry) {
        Err(error) if error.root_cause().is::<std::io::Error>() => Err(error),
        name => Ok(name.ok().map(Into::into)),
    }
}

struct Speller<'a> {
    unit: &'a Unit<'a>,
    landmarks: &'a mut Landmarks,
    spellings: &'a mut Spellings,
    depth: usize,
}

impl Speller<'_> {
    fn function(&mut self, entry: &Entry) -> anyhow::Result<String> {
        let (scope, name) = (self.scope_of(entry)?, self.name(entry)?);
        let (stem, written) = template_text::split(&name);
        let mut arguments = self.arguments(entry)?;
        if is_call_of_closure(entry, &name) {
            // GCC lists those of a generic lambda twice.
            arguments.truncate(written.len());
        }
        bounded(scope + &if arguments.is_empty() { stem.into() } else { angled(stem, &arguments) })
    }

    /// What precedes the name of `entry`, up to and with the last `::`.
    fn scope_of(&mut self, entry: &Entry) -> anyhow::Result<String> {
        let outer = self.outer(entry)?;
        Ok(if outer == self.unit.root.offset() { String::new() } else { format!("{}::", self.at(outer)?) })
    }

    /// The namespace, class or function that holds `entry`, or else the root.
    fn outer(&mut self, entry: &Entry) -> anyhow::Result<UnitOffset> {
        let mut offset = self.unit.parent(entry.offset(), self.landmarks)?;
        while self.unit.entry(offset)?.tag() == gimli::DW_TAG_lexical_block {
            self.spend(1)?;
            offset = self.unit.parent(offset, self.landmarks)?;
        }
        Ok(offset)
    }

    /// The type or the scope at `offset`.
    fn at(&mut self, offset: UnitOffset) -> anyhow::Result<Arc<str>> {
        if let Some(known) = self.spellings.known.get(&self.key(offset)).cloned() {
            let known = known.context("it has no spelling")?;
            return self.spend(known.len()).map(|()| known);
        }
        ensure!(self.depth < MAX_DEPTH, "its types nest too deeply");
        self.depth += 1;
        let spelled =
            self.unit.entry(offset).and_then(|entry| bounded(self.spell(&entry)?)).map(Arc::<str>::from);
        self.depth -= 1;
        self.spend(64 + spelled.as_ref().map_or(0, |spelled| spelled.len()))?;
        self.spellings.known.insert(self.key(offset), spelled.as_ref().ok().cloned());
        spelled
    }

    fn key(&self, offset: UnitOffset) -> Key {
        (self.unit.file, self.unit.extent.start, offset)
    }

    fn spell(&mut self, entry: &Entry) -> anyhow::Result<String> {
        if let Some(declaration) = reference(entry, gimli::DW_AT_specification)? {
            return Ok(self.at(declaration)?.to_string());
        }
        let is_named = entry.attr(gimli::DW_AT_name).is_some();
        Ok(match entry.tag() {
            gimli::DW_TAG_base_type | gimli::DW_TAG_unspecified_type => {
                template_text::argument(&self.name(entry)?)?
            }
            gimli::DW_TAG_typedef => self.type_of(entry)?,
            gimli::DW_TAG_const_type => self.type_of(entry)?.trim_end_matches(" const").to_owned() + " const",
            gimli::DW_TAG_volatile_type => self.type_of(entry)? + " volatile",
            gimli::DW_TAG_pointer_type => self.indirect(entry, "*")?,
            gimli::DW_TAG_reference_type => self.indirect(entry, "&")?,
            gimli::DW_TAG_rvalue_reference_type => self.indirect(entry, "&&")?,
            gimli::DW_TAG_subroutine_type => {
                format!("{} ({})", self.type_of(entry)?, self.parameters(entry)?.join(", "))
            }
            gimli::DW_TAG_namespace if !is_named => self.scope_of(entry)? + "(anonymous namespace)",
            gimli::DW_TAG_structure_type if !is_named => self.closure(entry)?,
            gimli::DW_TAG_namespace | gimli::DW_TAG_enumeration_type => {
                self.scope_of(entry)? + &self.name(entry)?
            }
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type => {
                self.class(entry)?
            }
            gimli::DW_TAG_subprogram => self.signature(entry)?,
            tag => bail!("{tag} has no spelling"),
        })
    }

    fn type_of(&mut self, entry: &Entry) -> anyhow::Result<String> {
        reference(entry, gimli::DW_AT_type)?
            .map_or(Ok("void".into()), |offset| Ok(self.at(offset)?.to_string()))
    }

    /// A pointer or a reference, whose `sign` stands within the type of a function.
    fn indirect(&mut self, entry: &Entry, sign: &str) -> anyhow::Result<String> {
        let target = self.type_of(entry)?;
        Ok(match template_text::before_parameters(&target) {
            Some(result) => format!("{result}({sign}){}", &target[result.len()..]),
            None => target + sign,
        })
    }

    /// GCC leaves out the entries of some arguments, such as an allocator's. The class's name has them all.
    fn class(&mut self, entry: &Entry) -> anyhow::Result<String> {
        let (scope, name) = (self.scope_of(entry)?, self.name(entry)?);
        let (stem, written) = template_text::split(&name);
        let arguments = self.arguments(entry)?;
        let is_whole = !arguments.is_empty() && arguments.len() == written.len();
        Ok(scope + &if is_whole { angled(stem, &arguments) } else { template_text::argument(&name)? })
    }

    /// A function as the scope of what it holds.
    fn signature(&mut self, entry: &Entry) -> anyhow::Result<String> {
        if let Some(symbol) = entry.attr_value(gimli::DW_AT_linkage_name) {
            let symbol = self.unit.string(symbol)?;
            return demangle::with_parameters(&String::from_utf8_lossy(&symbol)).context("it is not mangled");
        }
        let name = self.function(entry)?;
        // It is `main`, or has the linkage of C.
        if entry.attr(gimli::DW_AT_external).is_some() && !name.contains(['<', '(']) {
            return Ok(name);
        }
        let this = self.children(entry)?.into_iter().find(is_object_pointer);
        let this = this.map(|this| self.type_of(&this)).transpose()?.unwrap_or_default();
        let is_const = this.trim_end_matches(" const").ends_with(" const*");
        Ok(format!("{name}({}){}", self.parameters(entry)?.join(", "), if is_const { " const" } else { "" }))
    }

    /// Lambdas are numbered within their function, and from release 13 among those with the same parameters.
    fn closure(&mut self, entry: &Entry) -> anyhow::Result<String> {
        let (outer, parameters) =
            (self.outer(entry)?, self.parameters_of_closure(entry)?.context("it is no lambda")?);
        let outer = self.unit.entry(outer)?;
        ensure!(outer.tag() == gimli::DW_TAG_subprogram, "it is named after a variable");
        let producer = self.unit.root_string(gimli::DW_AT_producer)?.unwrap_or_default();
        let by_parameters =
            matches!(Producer::parse(&String::from_utf8_lossy(&producer)), Producer::Gcc(13..));
        let mut rank = 1;
        for (_, earlier) in self.unnamed_structures(&outer)?.iter().take_while(|one| one.1 != entry.offset())
        {
            let earlier = self.unit.entry(*earlier)?;
            rank += u32::from(if by_parameters {
                self.parameters_of_closure(&earlier)?.as_ref() == Some(&parameters)
            } else {
                self.is_closure(&earlier)?
            });
        }
        Ok(format!("{}{{lambda({parameters})#{rank}}}", self.scope_of(entry)?))
    }

    fn unnamed_structures(&mut self, function: &Entry) -> anyhow::Result<Arc<[Place]>> {
        let key = self.key(function.offset());
        if let Some(known) = self.spellings.unnamed.get(&key) {
            return Ok(known.clone());
        }
        let (mut found, mut holders) = (Vec::new(), vec![function.clone()]);
        while let Some(holder) = holders.pop() {
            for one in self.children(&holder)? {
                if one.tag() == gimli::DW_TAG_lexical_block {
                    holders.push(one);
                } else if one.tag() == gimli::DW_TAG_structure_type && one.attr(gimli::DW_AT_name).is_none() {
                    let position = [gimli::DW_AT_decl_line, gimli::DW_AT_decl_column];
                    found.push((position.map(|name| number(one.attrs(), name)), one.offset()));
                }
            }
        }
        found.sort_unstable();
        Ok(self.spellings.unnamed.entry(key).or_insert(found.into()).clone())
    }

    /// A generic lambda that is never called has no `operator()`, only a destructor.
    fn is_closure(&mut self, structure: &Entry) -> anyhow::Result<bool> {
        let tells = |one: &Entry, name: String| name == "~<lambda>" || is_call_of_closure(one, &name);
        Ok(self.children(structure)?.iter().any(|one| self.name(one).is_ok_and(|name| tells(one, name))))
    }

    /// Those of a generic lambda are known only from an instance, which has a type for each `auto`.
    fn parameters_of_closure(&mut self, closure: &Entry) -> anyhow::Result<Option<String>> {
        let members = self.children(closure)?;
        let is_call = |one: &Entry| self.name(one).is_ok_and(|name| is_call_of_closure(one, &name));
        let Some(call) = members.iter().find(|one| is_call(one)) else { return Ok(None) };
        let autos = template_text::split(&self.name(call)?).1.len();
        let mut deduced = (1..).zip(self.arguments(call)?.into_iter().take(autos)).peekable();
        let mut parameters = self.parameters(call)?;
        for parameter in &mut parameters {
            let is_deduced = |(_, deduced): &(u32, String)| {
                parameter
                    .strip_prefix(deduced)
                    .is_some_and(|rest| rest.replace(" const", "").trim_matches(['*', '&']).is_empty())
            };
            if let Some((number, deduced)) = deduced.next_if(is_deduced) {
                let rest = if deduced.ends_with('&') { "&&" } else { &parameter[deduced.len()..] };
                *parameter = format!("auto:{number}{rest}");
            }
        }
        Ok(Some(parameters.join(", ")))
    }

    fn parameters(&mut self, function: &Entry) -> anyhow::Result<Vec<String>> {
        let mut parameters = self.children(function)?;
        parameters.retain(|one| one.tag() == gimli::DW_TAG_formal_parameter && !is_object_pointer(one));
        parameters.iter().map(|one| Ok(self.type_of(one)?.trim_end_matches(" const").into())).collect()
    }

    /// The arguments of a template, with those of a pack among them.
    fn arguments(&mut self, template: &Entry) -> anyhow::Result<Vec<String>> {
        let mut arguments = Vec::new();
        for child in self.children(template)? {
            let is_pack = child.tag() == gimli::DW_TAG_GNU_template_parameter_pack;
            for one in if is_pack { self.children(&child)? } else { vec![child] } {
                match one.tag() {
                    gimli::DW_TAG_template_type_parameter => arguments.push(self.type_of(&one)?),
                    gimli::DW_TAG_template_value_parameter => {
                        let value = one.attr_value(gimli::DW_AT_const_value).context("it is no number")?;
                        let value =
                            value.udata_value().map(i128::from).or(value.sdata_value().map(i128::from));
                        arguments.push(template_text::literal(
                            &self.type_of(&one)?,
                            value.context("it is no number")?,
                        ));
                    }
                    _ => {}
                }
            }
        }
        Ok(arguments)
    }

    fn children(&mut self, entry: &Entry) -> anyhow::Result<Vec<Entry>> {
        self.spend(1)?;
        let read = self.unit.children(entry);
        self.spend(read.as_ref().map_or(1 << 20, |(_, bytes)| *bytes) / 16)?;
        Ok(read?.0)
    }

    fn name(&self, entry: &Entry) -> anyhow::Result<String> {
        let name = entry.attr_value(gimli::DW_AT_name).context("it has no name")?;
        Ok(String::from_utf8_lossy(&self.unit.string(name)?).into())
    }

    fn spend(&mut self, work: usize) -> anyhow::Result<()> {
        self.spellings.work = self.spellings.work.saturating_add(work);
        ensure!(self.spellings.work < MAX_WORK, "its names are implausibly long");
        Ok(())
    }
}

/// A name can double with each type that it goes through.
fn bounded(name: String) -> anyhow::Result<String> {
    ensure!(name.len() <= demangle::MAX_BYTES, "its name is implausibly long");
    Ok(name)
}

fn reference(entry: &Entry, attribute: gimli::DwAt) -> anyhow::Result<Option<UnitOffset>> {
    match entry.attr_value(attribute) {
        Some(AttributeValue::UnitRef(offset)) => Ok(Some(offset)),
        Some(_) => bail!("it lies in another unit"),
        None => Ok(None),
    }
}

fn is_call_of_closure(entry: &Entry, name: &str) -> bool {
    name.starts_with("operator()") && entry.attr(gimli::DW_AT_artificial).is_some()
}

fn is_object_pointer(entry: &Entry) -> bool {
    entry.tag() == gimli::DW_TAG_formal_parameter && entry.attr(gimli::DW_AT_artificial).is_some()
}
