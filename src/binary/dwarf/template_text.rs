//! Turns GCC's way of writing C++ types into that of GNU's demangler: `const long int*` into `long const*`.

use anyhow::ensure;

/// Each level of a name is scanned anew, so a deeper one is refused.
const MAX_BRACKETS: usize = 512;

/// The name before its last list of template arguments, and those arguments.
pub fn split(name: &str) -> (&str, Vec<&str>) {
    let Some(list) = name.strip_suffix('>').filter(|_| !name.ends_with("->") && !name.ends_with("<=>"))
    else {
        return (name, Vec::new());
    };
    let (mut depth, mut end, mut arguments) = (0, list.len(), Vec::new());
    for (at, c) in list.char_indices().rev() {
        if depth == 0 && matches!(c, ',' | '<') {
            arguments.extend(Some(list[at + 1..end].trim()).filter(|argument| !argument.is_empty()));
            end = at;
        }
        depth += i64::from(matches!(c, '>' | ')')) - i64::from(matches!(c, '<' | '('));
        if depth < 0 {
            arguments.reverse();
            return (list[..at].trim_end(), arguments);
        }
    }
    (name, Vec::new())
}

/// `stem` with a list of template arguments.
pub fn angled(stem: &str, arguments: &[String]) -> String {
    let list = arguments.join(", ");
    let space = |is_needed| if is_needed { " " } else { "" };
    format!("{stem}{}<{list}{}>", space(stem.ends_with('<')), space(list.ends_with('>')))
}

/// One type or value. The number of a lambda, and the type of a number, are not in the text.
pub fn argument(text: &str) -> anyhow::Result<String> {
    ensure!(
        !text.contains("<lambda") && text.matches(['<', '>']).count() < MAX_BRACKETS,
        "its name does not tell"
    );
    let mut core = text;
    while let Some(rest) = ["*", "&", " const"].iter().find_map(|end| core.strip_suffix(end)) {
        core = rest;
    }
    let after = &text[core.len()..];
    let (core, constant) = core.strip_prefix("const ").map_or((core, ""), |core| (core, " const"));
    // A member of a template follows its last bracket.
    let (template, member) = core.split_at(core.rfind('>').map_or(core.len(), |at| at + 1));
    let core = match split(template) {
        (stem, _) if stem == template => fundamental(core).into(),
        (stem, arguments) => {
            let arguments: Vec<_> = arguments.into_iter().map(argument).collect::<Result<_, _>>()?;
            angled(&argument(stem)?, &arguments) + member
        }
    };
    Ok(format!("{core}{constant}{after}"))
}

fn fundamental(name: &str) -> &str {
    match name {
        "short int" => "short",
        "long int" => "long",
        "long long int" => "long long",
        "short unsigned int" => "unsigned short",
        "long unsigned int" => "unsigned long",
        "long long unsigned int" => "unsigned long long",
        "__int128 unsigned" => "unsigned __int128",
        other => other,
    }
}

/// A `value` of the type `kind`, as a template's argument.
pub fn literal(kind: &str, value: i128) -> String {
    let suffix = match kind.trim_end_matches(" const") {
        "bool" => return (value != 0).to_string(),
        "int" => "",
        "unsigned int" => "u",
        "long" => "l",
        "unsigned long" => "ul",
        "long long" => "ll",
        "unsigned long long" => "ull",
        kind => return format!("({kind}){value}"),
    };
    format!("{value}{suffix}")
}

/// If `kind` is the type of a function, as `int (long)` is: all before its parameters.
pub fn before_parameters(kind: &str) -> Option<&str> {
    let mut depth = 0;
    let (at, _) = kind.strip_suffix(')')?.char_indices().rfind(|&(_, c)| {
        depth += i64::from(c == ')') - i64::from(c == '(');
        depth < 0
    })?;
    Some(&kind[..at]).filter(|result| result.ends_with(' '))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn types_are_written_as_the_demangler_writes_them() {
        for (text, demangled) in [
            ("const long unsigned int* const&", "unsigned long const* const&"),
            ("allocator<pair<const text<char>, long int> >", "allocator<pair<text<char> const, long> >"),
            ("const map<short int>::node<void>::key*", "map<short>::node<void>::key const*"),
            ("tuple<>", "tuple<>"),
        ] {
            assert_eq!(argument(text).unwrap(), demangled);
        }
    }

    #[test]
    fn the_brackets_of_an_operator_are_not_taken_for_a_list() {
        assert_eq!(split("operator< <int, f(int, int)::S>"), ("operator<", vec!["int", "f(int, int)::S"]));
        for name in ["operator>", "operator>>", "operator->", "operator<=>"] {
            assert_eq!(split(name), (name, Vec::new()));
        }
    }

    #[test]
    fn deep_nesting_is_refused_whatever_opens_it() {
        assert!(["(>", "<>", "<"].iter().all(|level| argument(&level.repeat(500_000)).is_err()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn any_text_is_survived(text in "([<>(),*& :é]|const |long int){0,24}") {
            let _ = (argument(&text), before_parameters(&text));
            prop_assert!(text.starts_with(split(&text).0));
        }
    }
}
