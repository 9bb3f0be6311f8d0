//! Rows through chunks and back, also when writer and reader declare them differently.

use std::io::Write;

use proptest::prelude::*;

use super::chunk::Chunk;
use super::*;
use crate::text::Text;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Colour {
    #[default]
    Unknown,
    Red,
    Green,
}

/// As a later version declares it.
#[derive(Clone, Debug, Default, PartialEq)]
struct Later {
    plain: u64,
    delta: i64,
    rising: u32,
    parent: u64,
    text: Text,
    colour: Colour,
}

impl Row for Later {
    const STREAM: &'static str = "things";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("plain", |row| &mut row.plain);
        columns.delta("delta", |row| &mut row.delta);
        columns.number("rising", Encoding::Rising, |row| &mut row.rising);
        columns.number("parent", Encoding::Parents, |row| &mut row.parent);
        columns.text("text", |row| &mut row.text);
        columns.word(
            "colour",
            &[(Colour::Red, "red"), (Colour::Green, "green")],
            |row| &mut row.colour,
        );
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Earlier {
    renamed: u8,
    absent: u32,
    retyped: u32,
    colour: Colour,
}

impl Row for Earlier {
    const STREAM: &'static str = "things";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.word("colour", &[(Colour::Red, "red")], |row| &mut row.colour);
        columns.delta("plain", |row| &mut row.renamed);
        columns.plain("absent", |row| &mut row.absent);
        columns.plain("text", |row| &mut row.retyped);
    }
}

/// Also gives what the reader skipped.
fn round_trip<R: Row>(rows: Vec<Later>) -> (Option<Vec<R>>, Vec<String>) {
    let (mut content, mut file) = (Content::default(), tempfile::tempfile().unwrap());
    content.extend(rows);
    file.write_all(&Encoder::new().unwrap().open_segment(content).unwrap())
        .unwrap();
    let (chunk, mut dictionary, skipped) = (
        Chunk::read(&file, 0).unwrap(),
        Dictionary::default(),
        Skipped::default(),
    );
    dictionary.scan(&chunk).unwrap();
    (
        Packed::new(chunk, &dictionary, &skipped).unwrap().rows(),
        skipped.list(),
    )
}

#[test]
fn a_reader_skips_the_columns_and_words_that_it_does_not_know_and_says_so() {
    let row = |plain, colour| Later {
        plain,
        delta: 5,
        text: "x".into(),
        colour,
        ..Later::default()
    };
    let (rows, skipped) = round_trip::<Earlier>(vec![row(7, Colour::Green), row(9, Colour::Red)]);
    let expected = |renamed, colour| Earlier {
        renamed,
        colour,
        ..Earlier::default()
    };
    assert_eq!(
        rows.unwrap(),
        [expected(7, Colour::Unknown), expected(9, Colour::Red)]
    );
    assert_eq!(
        skipped,
        [
            "the column things.delta",
            "the column things.text",
            "the value `green` of things.colour"
        ]
    );
}

#[test]
fn a_number_that_does_not_fit_is_damage() {
    assert_eq!(
        round_trip::<Earlier>(vec![Later {
            plain: 256,
            colour: Colour::Red,
            ..Later::default()
        }])
        .0,
        None
    );
}

#[test]
fn rows_that_pack_to_nothing_are_padded_so_that_they_are_no_bomb() {
    let rows = vec![
        Later {
            plain: 1,
            colour: Colour::Red,
            ..Later::default()
        };
        100_000
    ];
    assert_eq!(round_trip::<Later>(rows.clone()).0, Some(rows));
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn rows_survive_their_columns(values in prop::collection::vec(
        (any::<u64>(), 0..64_u32, "[ab]{0,3}"),
        0..400,
    )) {
        let row = |(bits, shift, text): (u64, u32, String)| Later {
            plain: bits >> shift,
            delta: bits as i64 >> shift,
            rising: (bits >> shift) as u32,
            parent: bits.rotate_left(7) >> shift,
            text: text.into(),
            colour: if bits % 2 == 0 {
                Colour::Red
            } else {
                Colour::Green
            },
        };
        let rows: Vec<_> = values.into_iter().map(row).collect();
        prop_assert_eq!(round_trip::<Later>(rows.clone()), (Some(rows), Vec::new()));
    }
}

#[test]
fn the_names_that_every_dictionary_starts_with_never_change() {
    let all = Vec::from_iter(known_names::known_names()).join(" ");
    assert_eq!(crc32fast::hash(all.as_bytes()), 0xd978ce06);
}
