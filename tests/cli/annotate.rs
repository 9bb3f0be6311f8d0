//! Source lines and instructions.

use serde_json::Value;

use crate::scratch::{Fields, Scratch, line_of};

fn hottest<'a>(annotation: &'a Value, list: &str) -> &'a Value {
    annotation[list]
        .as_array()
        .unwrap()
        .iter()
        .max_by_key(|row| row.at("samples").as_u64().unwrap())
        .unwrap()
}

#[test]
fn inlined_code_is_charged_to_its_call_and_the_loop_is_one_block() {
    let scratch = Scratch::after("build chain.c; sampler record -- ./chain");
    for function in ["middle", "wrapper"] {
        let annotation = scratch.json(&format!("sampler annotate {function} --format json"));
        let (line, block) = (
            hottest(&annotation, "lines"),
            hottest(&annotation, "blocks"),
        );
        assert_eq!(
            line["line"].to_string(),
            line_of("chain.c", &format!("void {function}"))
        );
        assert!(
            line["text"].as_str().unwrap().contains(function)
                && line["percent"].as_f64().unwrap() > 95.0,
            "{line}"
        );
        assert!(
            block["percent"].as_f64().unwrap() > 90.0 && block["loop_depth"] == 2,
            "{block}"
        );
    }
    let text = scratch.ok("sampler annotate middle --asm").stdout;
    assert!(
        text.contains("<clock_ms>") && text.contains("  loop"),
        "{text}"
    );
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_cases_of_a_switch_are_blocks_of_its_loop_and_the_source_ends_with_the_function() {
    for flags in ["", "-fno-pie -no-pie"] {
        let scratch = Scratch::after(&format!(
            "build switch.c {flags}; sampler record -- ./switch"
        ));
        let annotation = scratch.json("sampler annotate machine --format json");
        let (blocks, line) = (annotation["blocks"].as_array().unwrap(), |text| {
            line_of("switch.c", text)
        });
        for case in ["case 0", "case 1", "case 2", "case 5"].map(line) {
            let starts_case =
                |block: &&Value| block["instructions"][0]["line"].as_u64() == case.parse().ok();
            assert!(
                blocks
                    .iter()
                    .filter(starts_case)
                    .any(|block| block["loop_depth"] == 1),
                "{flags} {case}: {blocks:?}"
            );
        }
        let source = annotation["lines"].to_string();
        assert!(
            source.contains("case 5") && !source.contains("neighbour"),
            "{source}"
        );
    }
}

#[test]
fn code_without_symbols_is_disassembled() {
    let scratch = Scratch::after("build chain.c -s; sampler record -- ./chain");
    let name = scratch.report("--view hotspot")["rows"][0]["function"]
        .as_str()
        .unwrap()
        .to_owned();
    let annotation = scratch.json(&format!("sampler annotate {name} --format json"));
    assert!(
        annotation["lines"] == serde_json::json!([])
            && hottest(&annotation, "blocks")["percent"].as_f64().unwrap() > 90.0
    );
    assert!(
        scratch
            .ok(&format!("sampler annotate {name}"))
            .stdout
            .contains("block 0x")
    );
}

#[test]
fn an_ambiguous_or_unknown_name_lists_what_there_is() {
    let scratch = Scratch::after("build split.c; sampler record -- ./split 200");
    scratch.fails(
        "sampler annotate '*i[rf]*' --module split",
        1,
        "2. fifth (split, split.c:",
    );
    assert!(
        scratch
            .ok("sampler annotate '*i[rf]*' --module split --nth 2")
            .stdout
            .starts_with("fifth in split")
    );
    scratch.fails("sampler annotate halve", 1, "there is: half");
}

#[test]
fn changed_files_are_never_shown_as_if_they_matched() {
    let scratch = Scratch::after(
        "mkdir src; cp $F/split.c src; cc -O2 -g -I$F src/split.c -o split; sampler record -- ./split 200",
    );
    let shows_source = |flags: &str| {
        scratch
            .ok(&format!("sampler annotate half {flags}"))
            .stdout
            .contains("BURN")
    };
    scratch.ok("touch src/split.c");
    assert!(shows_source(""), "only the content counts");
    scratch.ok("cp -r src moved; sed -i '3i // new' src/split.c; cp split kept; cc -O1 -g -I$F src/split.c -o split");
    let ran = scratch.ok("sampler annotate half --asm");
    assert!(ran.stdout.starts_with("half in split"), "{}", ran.stdout);
    assert!(
        !ran.stdout.contains("BURN") && !ran.stdout.contains("block 0x"),
        "{}",
        ran.stdout
    );
    assert!(
        ran.stderr.contains("split.c has changed") && ran.stderr.contains("/split has changed"),
        "{}",
        ran.stderr
    );
    assert!(shows_source("--source moved") && shows_source("--source $PWD/src=moved"));
    assert!(
        scratch
            .ok("sampler annotate half --asm --symbols .")
            .stdout
            .contains("block 0x")
    );
}
