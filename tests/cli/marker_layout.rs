//! Holds `sampler.h` to the layout that `sampler_markers::layout` declares.

use std::mem::offset_of;

use sampler_markers::layout::{self, Header, Kind, Owner, Private, RecordHeader, Ring, Shared};

use crate::scratch::Scratch;

/// A C expression, and the value that it must have.
struct Claim(String, u64);

macro_rules! constants {
    ($($name:ident)*) => { [$(Claim(format!("SAMPLER_V1_{}", stringify!($name)), layout::$name as u64)),*] };
}

macro_rules! offsets {
    ($c:literal, $rust:ty: $($field:ident)*) => {
        [$(Claim(format!("offsetof(struct {}, {})", $c, stringify!($field)), offset_of!($rust, $field) as u64)),*]
    };
}

/// What every copy of the header declares.
fn declarations() -> Vec<Claim> {
    let mut claims = Vec::from(constants!(MAGIC RINGS RING_SIZE PAGE FIRST_RING STRIDE SIZE));
    claims.extend(offsets!("sampler_v1_shared", Shared: rings));
    claims
        .extend(offsets!("sampler_v1_shared", Header: magic version is_on is_seen deadline rings_used dropped reader));
    claims.extend(
        offsets!("sampler_v1_ring", Ring: owner head dropped pops pushes has_gap is_busy tail),
    );
    claims.push(Claim(
        "sizeof(struct sampler_v1_shared)".into(),
        size_of::<Shared>() as u64,
    ));
    claims.push(Claim(
        "sizeof(struct sampler_v1_ring)".into(),
        size_of::<Ring>() as u64,
    ));
    // Only the crate writes the kinds from `Open` on.
    for kind in (1..Kind::Open as u16).map(|number| Kind::from_number(number).unwrap()) {
        let name = format!("{kind:?}")
            .replace("Request", "Request_")
            .to_uppercase();
        claims.push(Claim(format!("SAMPLER_V1_{name}"), kind as u64));
    }
    claims
}

/// What it does by arithmetic, seen in the memory after `sampler_field("key", "value")`.
fn behaviour() -> Vec<Claim> {
    let record = RecordHeader {
        time: 0,
        kind: Kind::Field as u16,
        first_length: 3,
        second_length: 5,
        number: 0,
    };
    let private = |offset| {
        format!(
            "*(uint64_t *)((char *)sampler_v1_memory + {})",
            layout::FIRST_RING + offset
        )
    };
    let [pid_unit, tid_unit] =
        [Owner { pid: 1, tid: 0 }, Owner { pid: 0, tid: 1 }].map(Owner::to_word);
    vec![
        Claim("sampler_v1_memory->magic".into(), layout::MAGIC),
        Claim("sampler_v1_memory->version".into(), layout::VERSION.into()),
        Claim(
            "sampler_v1_self.ring->head - head".into(),
            record.record_size() as u64,
        ),
        Claim("((uint64_t *)record)[1]".into(), record.to_words()[1]),
        Claim("((uint64_t *)record)[2]".into(), record.to_words()[2]),
        Claim(
            format!("memcmp(record + {}, \"keyvalue\", 8)", RecordHeader::SIZE),
            0,
        ),
        Claim(
            format!(
                "sampler_v1_self.ring->owner == getpid() * {pid_unit}ul + gettid() * {tid_unit}ul"
            ),
            1,
        ),
        Claim(
            format!("{} == getpid()", private(offset_of!(Private, pid))),
            1,
        ),
        Claim(
            format!(
                "{} == (uint64_t)sampler_v1_self.bytes",
                private(offset_of!(Private, ring_addresses))
            ),
            1,
        ),
    ]
}

fn check(folder: &str, claims: impl Iterator<Item = Claim>) {
    let checks =
        claims.map(|Claim(c, value)| format!("if ((uint64_t)({c}) != {value}u) puts({c:?});\n"));
    let source = format!(
        r#"#define _GNU_SOURCE
        #include <sampler.h>
        #include <stddef.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(void) {{
          sampler_point("first");
          uint64_t head = sampler_v1_self.ring->head;
          unsigned char *record = sampler_v1_self.bytes + head;
          sampler_field("key", "value");
          {}
        }}"#,
        checks.collect::<String>()
    );
    let scratch = Scratch::new();
    std::fs::write(scratch.path("check.c"), source).unwrap();
    assert_eq!(
        scratch
            .ok(&format!("cc -I\"$F/{folder}\" check.c; ./a.out"))
            .stdout,
        "",
        "these differ"
    );
}

#[test]
fn the_header_has_the_declared_layout() {
    let numbers = constants!(VERSION LONGEST_TEXT TIMER_SLACK UNSEEN_TIME UNSEEN_BYTES);
    let names = [
        ("NAME", layout::NAME),
        ("ANNOUNCEMENT", layout::ANNOUNCEMENT),
    ]
    .map(|(name, text)| Claim(format!("strcmp(SAMPLER_V1_{name}, {text:?})"), 0));
    check(
        "../../include",
        declarations()
            .into_iter()
            .chain(behaviour())
            .chain(numbers)
            .chain(names),
    );
}

#[test]
fn so_has_the_released_header() {
    check("released", declarations().into_iter().chain(behaviour()));
}

#[test]
fn the_name_ends_with_the_version() {
    let path = format!("/memfd:{}", layout::NAME.to_str().unwrap());
    assert_eq!(path, format!("{}{}", layout::PATH_PREFIX, layout::VERSION));
}
