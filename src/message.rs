//! Text for people, into which names from other people's files have gone.

/// `text` as one line, without the characters that steer a terminal or turn the direction of what follows.
pub fn printable(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(steers, "\u{fffd}")
}

/// `message` without its numbers, which change with every roll. Messages of one wording are repeats.
pub fn wording(message: &str) -> String {
    message.replace(|c: char| c.is_ascii_digit(), "")
}
