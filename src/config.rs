//! The configuration file. Its keys are the long options, and its values go through their parsers, so
//! the two cannot drift apart. The command line wins over a target's table, and that over the top level.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command, CommandFactory, Parser};
use toml::{Table, Value};

use crate::cli::{Cli, DEFAULT_OUT, WAYS_IN};

/// The key of the targets' tables.
const TARGETS: &str = "target";

/// Settings as words of a command line, by the id of their option. Those of a flag that is off are none.
type Layer = BTreeMap<String, Vec<OsString>>;

/// The command line of each target, with its name, that `words` and the file at `path` come to.
pub fn targets(path: &Path, words: &[OsString]) -> anyhow::Result<Vec<(Option<String>, Cli)>> {
    let read = || combine(toml::from_str(&std::fs::read_to_string(path)?)?, words);
    read().with_context(|| format!("cannot use --config {}", path.display()))
}

fn combine(mut file: Table, words: &[OsString]) -> anyhow::Result<Vec<(Option<String>, Cli)>> {
    let options = Cli::command();
    let matches = options.clone().try_get_matches_from(words)?;
    let is_typed = |id: &&str| matches.value_source(id) == Some(ValueSource::CommandLine);
    let ids = options.get_arguments().map(|option| option.get_id().as_str());
    let typed: Layer = ids.filter(is_typed).map(|id| (id.into(), Vec::new())).collect();

    const HOW: &str = "give each target a table of its own, such as [target.web]";
    let Value::Table(tables) = file.remove(TARGETS).unwrap_or(Table::new().into()) else { bail!(HOW) };
    let top = layer(&options, &file)?;
    let mut own_layers = Vec::new();
    for (name, table) in tables {
        let is_plain = !name.is_empty() && !name.starts_with('.') && !name.contains(['/', '\0']);
        ensure!(is_plain, "the target {name:?} needs a name that can be a folder's");
        let own =
            layer(&options, table.as_table().context(HOW)?).with_context(|| format!("in [target.{name}]"))?;
        own_layers.push((name, own));
    }
    if own_layers.is_empty() || WAYS_IN.iter().any(|&id| typed.contains_key(id)) {
        return Ok(vec![(None, parse(&options, &[&typed, &top], words)?)]);
    }

    let mut targets = Vec::new();
    let mut folders = BTreeMap::<PathBuf, String>::new();
    for (name, own) in own_layers {
        let mut cli =
            parse(&options, &[&typed, &own, &top], words).with_context(|| format!("in [target.{name}]"))?;
        let out = cli.output.out.get_or_insert(DEFAULT_OUT.into());
        if typed.contains_key("out") || !own.contains_key("out") {
            out.push(&name);
        }
        if let Some(other) = folders.insert(std::path::absolute(&out)?, name.clone()) {
            bail!("the targets {other} and {name} both write to {}; give each its own `out`", out.display());
        }
        targets.push((Some(name), cli));
    }
    ensure!(targets.iter().filter(|(_, cli)| cli.input.stdin).count() < 2, "only one target can read stdin");
    Ok(targets)
}

/// Adds to the typed `words` those settings of `layers` that no earlier layer has overruled.
fn parse(options: &Command, layers: &[&Layer], words: &[OsString]) -> anyhow::Result<Cli> {
    let mut all = words.to_vec();
    for (rank, layer) in layers.iter().enumerate() {
        let winners = || layers[..rank].iter().flat_map(|earlier| earlier.keys());
        for (id, added) in layer.iter().filter(|(id, _)| !winners().any(|won| are_rivals(options, id, won))) {
            // Of --trace and --no-trace the later wins, and all that follows `--` is the command.
            let place = if id == "command" { all.len() } else { 1 };
            all.splice(place..place, added.iter().cloned());
        }
    }
    let cli = Cli::try_parse_from(all).map_err(|error| gist(&error))?;
    ensure!(cli.input.has_way_in(), "there is nothing to record. Set one of {}", WAYS_IN.join(", "));
    Ok(cli)
}

/// Whether setting one of two options unsets the other.
fn are_rivals(options: &Command, one: &str, other: &str) -> bool {
    let excludes = |one: &str, other: &str| {
        let option = options.get_arguments().find(|option| option.get_id() == one);
        option.is_some_and(|one| options.get_arg_conflicts_with(one).iter().any(|arg| arg.get_id() == other))
    };
    one == other
        || WAYS_IN.contains(&one) && WAYS_IN.contains(&other)
        || excludes(one, other)
        || excludes(other, one)
}

fn layer(options: &Command, table: &Table) -> anyhow::Result<Layer> {
    let mut layer = Layer::new();
    for (key, value) in table {
        let option = option_for(options, key)?;
        let words = words_for(options, option, value).with_context(|| format!("`{key}`"))?;
        let alone = ["afdo-live".into(), "--config=-".into()].into_iter().chain(words.iter().cloned());
        Cli::try_parse_from(alone).map_err(|error| gist(&error).context(format!("`{key}`")))?;
        // An empty list or `stdin = false` chooses no way in, and so must not overrule one.
        if !(words.is_empty() && WAYS_IN.contains(&option.get_id().as_str())) {
            ensure!(layer.insert(option.get_id().to_string(), words).is_none(), "`{key}` is set twice");
        }
    }
    Ok(layer)
}

fn key_of(option: &Arg) -> &str {
    option.get_long().unwrap_or(option.get_id().as_str())
}

fn option_for<'a>(options: &'a Command, key: &str) -> anyhow::Result<&'a Arg> {
    let known = || options.get_arguments().filter(|option| option.get_id() != "config");
    known().find(|option| key_of(option) == key.replace('_', "-")).ok_or_else(|| {
        let likeness = |known: &str| strsim::jaro_winkler(&key.to_lowercase(), known);
        let nearest = known().map(key_of).chain([TARGETS]).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        match nearest.unwrap_or_default() {
            nearest if nearest == key => anyhow!("a target cannot hold other targets"),
            nearest => anyhow!("unknown key `{key}`. The nearest known one is `{nearest}`"),
        }
    })
}

fn words_for(options: &Command, option: &Arg, value: &Value) -> anyhow::Result<Vec<OsString>> {
    let key = key_of(option);
    if !option.get_action().takes_values() {
        let opposite = format!("no-{key}");
        return Ok(match value.as_bool().context("use true or false, without quotes")? {
            true => vec![format!("--{key}").into()],
            false if option_for(options, &opposite).is_ok() => vec![format!("--{opposite}").into()],
            false => Vec::new(),
        });
    }
    let values = match value {
        Value::Array(list) if matches!(option.get_action(), ArgAction::Append) => list.as_slice(),
        single => std::slice::from_ref(single),
    };
    let prefix = if option.is_positional() { String::new() } else { format!("--{key}=") };
    let word = |value: &Value| match value {
        Value::String(text) => Ok(format!("{prefix}{text}").into()),
        Value::Integer(number) => Ok(format!("{prefix}{number}").into()),
        Value::Float(number) => Ok(format!("{prefix}{number}").into()),
        other => Err(anyhow!("use one string or number here, not this {}", other.type_str())),
    };
    let separator = (option.is_positional() && !values.is_empty()).then(|| Ok("--".into()));
    separator.into_iter().chain(values.iter().map(word)).collect()
}

/// What clap has found wrong, without its usage text.
fn gist(error: &clap::Error) -> anyhow::Error {
    let text = error.to_string();
    anyhow!("{}", text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: "))
}
