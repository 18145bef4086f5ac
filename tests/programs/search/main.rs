//! search SCRIPT [REPEAT]: makes up documents, indexes, queries, packs and compares them, and prints a hash
//! of the results.
//!
//! It has the shape of everyday Rust: iterators, enums, trait objects, strings and the standard
//! collections. The script has one command a line:
//!
//!   load SEED DOCUMENTS   replaces the documents and their index
//!   query TIMES SHAPE     in prefix form: `&`, `|` and `-` take two operands; `w` is a word, `p` a prefix
//!   spell TIMES           suggests words for misspelt ones
//!   pack DOCUMENTS        compresses documents and expands them again
//!   diff DOCUMENTS        compares documents with edited copies

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::error::Error;
use std::fmt::Write;
use std::hash::{BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::iter::Peekable;

/// A hash map that does the same work in every run.
type Map<K, V> = HashMap<K, V, BuildHasherDefault<DefaultHasher>>;

#[derive(Default)]
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    fn skewed(&mut self, limit: usize) -> usize {
        (0..3).fold(limit, |limit, _| self.below(limit) + 1) - 1
    }

    fn word(&mut self) -> String {
        const SYLLABLES: [&str; 16] = [
            "ta", "ri", "on", "ke", "mu", "sel", "dra", "i", "pho", "ne", "qua", "lé", "st", "or", "bi", "zu",
        ];
        let mut number = self.skewed(20_000) + 16;
        let mut word = String::new();
        while number > 0 {
            word += SYLLABLES[number % 16];
            number /= 16;
        }
        word + ["", "", "", "s", "ed", "ing", "ly"][self.below(7)]
    }

    fn document(&mut self) -> String {
        let mut text = String::new();
        for _ in 0..20 + self.below(200) {
            let _ = match self.below(24) {
                0 => write!(text, "{}. ", self.word()),
                1 => write!(text, "{}, ", self.word().to_uppercase()),
                2 => write!(text, "({}) ", self.below(3000)),
                _ => write!(text, "{} ", self.word()),
            };
        }
        text
    }
}

fn stem(word: &str) -> String {
    let word = word.to_lowercase();
    let stem = ["ing", "ed", "ly", "s"].iter().find_map(|suffix| word.strip_suffix(suffix));
    stem.filter(|stem| stem.len() > 2).unwrap_or(&word).to_owned()
}

/// The documents that hold one word, as variable-length gaps and counts.
#[derive(Default)]
struct Postings {
    bytes: Vec<u8>,
    last: u32,
    documents: u32,
}

#[derive(Clone, Copy)]
struct Hit {
    document: u32,
    score: u32,
}

type Hits<'a> = Box<dyn Iterator<Item = Hit> + 'a>;

impl Postings {
    fn push(&mut self, document: u32, count: u32) {
        for mut number in [document - self.last, count] {
            while number >= 0x80 {
                self.bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.bytes.push(number as u8);
        }
        self.last = document;
        self.documents += 1;
    }

    fn hits(&self) -> Hits<'_> {
        let mut numbers = self
            .bytes
            .split_inclusive(|byte| byte & 0x80 == 0)
            .map(|bytes| bytes.iter().rev().fold(0, |number, byte| number << 7 | u32::from(byte & 0x7f)));
        let mut document = 0;
        Box::new(std::iter::from_fn(move || {
            document += numbers.next()?;
            Some(Hit { document, score: numbers.next()? * 10_000 / (self.documents + 10) })
        }))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Operator {
    Both,
    Either,
    Without,
}

struct Merge<'a>(Operator, Peekable<Hits<'a>>, Peekable<Hits<'a>>);

impl Iterator for Merge<'_> {
    type Item = Hit;

    fn next(&mut self) -> Option<Hit> {
        let Self(operator, left, right) = self;
        loop {
            let order = match (left.peek(), right.peek()) {
                (Some(a), Some(b)) => a.document.cmp(&b.document),
                (Some(_), None) if *operator != Operator::Both => Ordering::Less,
                (None, Some(_)) if *operator == Operator::Either => Ordering::Greater,
                _ => return None,
            };
            let hit = match order {
                Ordering::Less => left.next().filter(|_| *operator != Operator::Both),
                Ordering::Greater => right.next().filter(|_| *operator == Operator::Either),
                Ordering::Equal => {
                    let (a, b) = (left.next()?, right.next()?);
                    (*operator != Operator::Without).then_some(Hit { score: a.score + b.score, ..a })
                }
            };
            if hit.is_some() {
                return hit;
            }
        }
    }
}

fn merge<'a>(operator: Operator, left: Hits<'a>, right: Hits<'a>) -> Hits<'a> {
    Box::new(Merge(operator, left.peekable(), right.peekable()))
}

fn edit_distance<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    let mut row: Vec<usize> = (0..=b.len()).collect();
    for (i, x) in a.iter().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], i + 1);
        for (j, y) in b.iter().enumerate() {
            let cost = if x == y { diagonal } else { 1 + diagonal.min(row[j]).min(row[j + 1]) };
            diagonal = std::mem::replace(&mut row[j + 1], cost);
        }
    }
    row[b.len()]
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Token {
    Byte(u8),
    Copy { back: u16, length: u8 },
}

fn compress(text: &[u8]) -> Vec<Token> {
    let mut seen: Map<&[u8], Vec<usize>> = Map::default();
    let (mut tokens, mut at) = (Vec::new(), 0);
    while at < text.len() {
        let earlier = seen.entry(&text[at..text.len().min(at + 3)]).or_default();
        let common =
            |from: usize| text[from..].iter().zip(&text[at..]).take(255).take_while(|(a, b)| a == b).count();
        let near = earlier.iter().rev().take(8).filter(|&&from| at - from < 1 << 16);
        let best = near.map(|&from| (common(from), from)).max().filter(|&(length, _)| length > 3);
        earlier.push(at);
        tokens.push(match best {
            Some((length, from)) => Token::Copy { back: (at - from) as u16, length: length as u8 },
            None => Token::Byte(text[at]),
        });
        at += best.map_or(1, |(length, _)| length);
    }
    tokens
}

fn expand(tokens: &[Token]) -> Vec<u8> {
    let mut text = Vec::new();
    for &token in tokens {
        match token {
            Token::Byte(byte) => text.push(byte),
            Token::Copy { back, length } => {
                (0..length).for_each(|_| text.push(text[text.len() - usize::from(back)]))
            }
        }
    }
    text
}

/// The size of the tokens under a Huffman code.
fn coded_bits(tokens: &[Token]) -> usize {
    let mut sorted = tokens.to_vec();
    sorted.sort_unstable();
    let mut trees: BinaryHeap<_> = sorted.chunk_by(PartialEq::eq).map(|same| Reverse(same.len())).collect();
    let mut bits = 0;
    while let (Some(Reverse(a)), Some(Reverse(b))) = (trees.pop(), trees.pop()) {
        bits += a + b;
        trees.push(Reverse(a + b));
    }
    bits
}

#[derive(Default)]
struct Library {
    documents: Vec<String>,
    index: BTreeMap<String, Postings>,
}

impl Library {
    fn load(random: &mut Random, documents: usize) -> Self {
        let documents: Vec<_> = (0..documents).map(|_| random.document()).collect();
        let mut index = BTreeMap::<_, Postings>::new();
        for (number, text) in (0..).zip(&documents) {
            let mut counts = Map::default();
            for word in text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
                *counts.entry(stem(word)).or_default() += 1;
            }
            counts.into_iter().for_each(|(word, count)| index.entry(word).or_default().push(number, count));
        }
        Self { documents, index }
    }

    fn words_from(&self, prefix: String) -> impl Iterator<Item = (&String, &Postings)> {
        self.index.range(prefix.clone()..).take_while(move |(word, _)| word.starts_with(&prefix))
    }

    fn plan(&self, shape: &mut std::str::Chars, random: &mut Random) -> Option<Hits<'_>> {
        let nothing = || Box::new(std::iter::empty()) as Hits;
        let operator = match shape.next()? {
            '&' => Operator::Both,
            '|' => Operator::Either,
            '-' => Operator::Without,
            'w' => return Some(self.index.get(&stem(&random.word())).map_or_else(nothing, Postings::hits)),
            'p' => {
                let words = self.words_from(random.word().chars().take(5).collect()).take(6);
                return Some(
                    words.fold(nothing(), |all, (_, word)| merge(Operator::Either, all, word.hits())),
                );
            }
            _ => return None,
        };
        Some(merge(operator, self.plan(shape, random)?, self.plan(shape, random)?))
    }

    fn query(&self, shape: &str, random: &mut Random) -> Option<Vec<u32>> {
        let mut hits: Vec<_> = self.plan(&mut shape.chars(), random)?.collect();
        hits.sort_by_key(|hit| Reverse(hit.score));
        Some(hits.iter().take(10).map(|hit| hit.document).collect())
    }

    fn spell(&self, random: &mut Random) -> Option<&String> {
        let mut typed: Vec<char> = random.word().chars().collect();
        let wrong = 1 + random.below(typed.len() - 1);
        typed[wrong] = 'x';
        let rank = |(word, postings): &(&String, &Postings)| {
            (edit_distance(&typed, &word.chars().collect::<Vec<_>>()), Reverse(postings.documents))
        };
        self.words_from(typed[0].into()).min_by_key(rank).map(|(word, _)| word)
    }

    fn pack(&self, documents: usize) -> usize {
        let text = self.documents[..documents].concat().into_bytes();
        let tokens = compress(&text);
        assert_eq!(expand(&tokens), text);
        coded_bits(&tokens)
    }

    fn diff(&self, document: usize, random: &mut Random) -> usize {
        let text = &self.documents[document];
        let edited = text.replace(&random.word(), "something else").replace(", ", " and ");
        let [old, new] = [text, &edited].map(|text| text.split_whitespace().collect::<Vec<_>>());
        edit_distance(&old, &new)
    }
}

fn run(script: &str, results: &mut DefaultHasher) -> Result<(), Box<dyn Error>> {
    let (mut library, mut random) = (Library::default(), Random::default());
    for line in script.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["load", seed, documents] => {
                random = Random(seed.parse()?);
                library = Library::load(&mut random, documents.parse()?);
            }
            ["query", times, shape] => {
                for _ in 0..times.parse()? {
                    library.query(shape, &mut random).ok_or("a query has a wrong shape")?.hash(results);
                }
            }
            ["spell", times] => (0..times.parse()?).for_each(|_| library.spell(&mut random).hash(results)),
            ["pack", documents] => library.pack(documents.parse()?).hash(results),
            ["diff", documents] => {
                (0..documents.parse()?).for_each(|n| library.diff(n, &mut random).hash(results))
            }
            _ => return Err(format!("unknown command: {line}").into()),
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let script = std::fs::read_to_string(arguments.next().ok_or("usage: search SCRIPT [REPEAT]")?)?;
    let mut results = DefaultHasher::new();
    for _ in 0..arguments.next().map_or(Ok(1), |repeat| repeat.parse())? {
        run(&script, &mut results)?;
    }
    println!("{:x}", results.finish());
    Ok(())
}
