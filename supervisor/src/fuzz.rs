//! Mutation fuzzing of the supervisor's parsers, none of which may panic.
//!
//! `FUZZ_ROUNDS` sets the number of inputs for each parser.

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use fastrand::Rng;
use shiftboss_shared::model::{
    Backoff, Name, Rate, Retention, Span, TimeFilter, Timeout, Timestamp,
};
use shiftboss_shared::operations::Import;
use shiftboss_shared::workflow::{Definition, Plan};

use crate::process::wire;

const DICTIONARY: [&str; 24] = [
    "0",
    "-1",
    ".",
    "1e308",
    "1e-320",
    "NaN",
    "inf",
    "9223372036854775807",
    "18446744073709551616",
    "99999999999d",
    "ms",
    "/",
    ",",
    "é",
    "\0",
    "\"",
    r"\ud800",
    "null",
    "[",
    "{}",
    " ",
    "\n",
    "+",
    "T",
];

fn mutate_text(rng: &mut Rng, seed: &str) -> String {
    let mut text = seed.to_owned();
    for _ in 0..rng.usize(1..4) {
        let from = text.floor_char_boundary(rng.usize(..=text.len()));
        let to = text.floor_char_boundary(from + rng.usize(..5));
        let copy_start = seed.floor_char_boundary(rng.usize(..seed.len()));
        let part = match rng.usize(..4) {
            0 => "",
            1 => &seed[copy_start..seed.floor_char_boundary(copy_start + rng.usize(..40))],
            _ => DICTIONARY[rng.usize(..DICTIONARY.len())],
        };
        text.replace_range(from..to, part);
    }
    text
}

/// Asserts that `is_valid` accepts all `seeds`, and some but not all of their mutations.
fn fuzz_parser(seeds: &[&str], is_valid: impl Fn(&str) -> bool) {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(4000, |rounds| rounds.parse().unwrap());
    seeds.iter().for_each(|text| assert!(is_valid(text), "{text}"));
    let mut rng = Rng::with_seed(1);
    let texts = (0..rounds).map(|round| mutate_text(&mut rng, seeds[round % seeds.len()]));
    let accepted = texts.filter(|text| is_valid(text)).count();
    assert!((1..rounds).contains(&accepted), "{accepted}");
}

/// Also asserts that each parsed value formats to text that parses again.
fn fuzz_round_trip<T: FromStr + Display>(seeds: &[&str]) {
    fuzz_parser(seeds, |text| {
        let formatted = text.parse::<T>().map(|value| value.to_string());
        formatted
            .inspect(|output| assert!(output.parse::<T>().is_ok(), "{text:?} became {output:?}"))
            .is_ok()
    });
}

#[test]
fn parses_mutated_protocol_messages() {
    let lines = [
        r#"{"type":"ready","protocol":1,"handlers":{"a":{"timeout":"5s","backoff":[1,2]}}}"#,
        r#"{"type":"done","seq":1,"result":[1],"dispatch":[{"handler":"a","delay":1.5}]}"#,
        r#"{"type":"fail","seq":2,"retry_in":3,"error":{"type":"E","message":"m"}}"#,
        r#"{"type":"snooze","seq":3,"seconds":10}"#,
        r#"{"type":"progress","seq":4,"data":{"done":1}}"#,
    ];
    fuzz_parser(&lines, |line| wire::parse_line(line.as_bytes()).is_ok());
}

#[test]
fn parses_mutated_durations_rates_and_times() {
    fuzz_round_trip::<Span>(&["90", "1.5s", "250ms", "7d"]);
    fuzz_round_trip::<Timestamp>(&["2030-01-02T03:04:05Z", "2030-01-02T03:04:05.5+02:00"]);
    fuzz_parser(&["10/1s", "5/m", "1000/1d"], |text| text.parse::<Rate>().is_ok());
    fuzz_parser(&["5s", "1s,10s,1m"], |text| text.parse::<Backoff>().is_ok());
    fuzz_parser(&["5m"], |text| text.parse::<Timeout>().is_ok());
    fuzz_parser(&["7d", "forever"], |text| text.parse::<Retention>().is_ok());
    fuzz_parser(&["2030-01-02", "2030-01-02T03:04:05Z"], |text| text.parse::<TimeFilter>().is_ok());
}

#[test]
fn parses_mutated_workflow_definitions() {
    let name: Name = "release".parse().unwrap();
    fuzz_parser(&[include_str!("../../examples/workflow/workflows/release.toml")], |text| {
        let checked = toml::from_str::<Definition>(text)
            .ok()
            .filter(|definition| definition.validate_definition().is_ok());
        checked.is_some_and(|definition| {
            Plan::new(&name, &BTreeMap::from([(name.clone(), definition)])).is_ok()
        })
    });
}

#[test]
fn parses_mutated_workflow_exports() {
    fuzz_parser(&[include_str!("../../tests/formats/1/run.json")], |text| {
        text.parse::<Import>().is_ok()
    });
}
