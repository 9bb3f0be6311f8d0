//! The views on fixed profiles.

use super::render::{Format, Screen};
use super::*;
use crate::profile::{Count, Cut, Profile};
use crate::query::{Apart, Filters, Inline, Selection};
use crate::store::testing::Draft;

fn draft() -> Draft {
    let mut draft = Draft::new(&["cpu-clock"]);
    draft
        .add(
            "main",
            0,
            None,
            &["main:3", "parse:10>std::vector::push_back:90"],
            300,
        )
        .add("main", 0, None, &["main:3", "parse:12>skip_spaces:4"], 150)
        .add(
            "main",
            0,
            None,
            &[
                "main:3",
                "parse:14",
                "parse:14",
                "libc.so.6!read",
                "[kernel]!vfs_read",
            ],
            50,
        )
        .add(
            "main",
            0,
            None,
            &[
                "main:4",
                "app::report::Writer::write_every_row_of_the_table:20",
            ],
            100,
        )
        .add(
            "worker",
            0,
            None,
            &["libc.so.6!start_thread", "libz.so!libz.so+0x1a20"],
            360,
        )
        .add(
            "worker",
            0,
            Some(Cut::TooDeep),
            &["parse:14", "parse:10"],
            40,
        );
    draft
}

fn rendered(
    profile: &Profile,
    filters: &Filters,
    view: &str,
    shape: Shape,
    format: Format,
    width: Option<usize>,
) -> String {
    let shape = Shape {
        for_people: format == Format::Table,
        ..shape
    };
    let Answer { report, .. } = Query {
        view: View::called(view),
        filters: filters.clone(),
        shape,
    }
    .answer(profile)
    .unwrap();
    let mut output = Vec::new();
    render::write(
        &report,
        format,
        Screen {
            width,
            has_color: false,
        },
        &mut output,
    )
    .unwrap();
    String::from_utf8(output).unwrap()
}

fn table(view: &str, shape: Shape) -> String {
    rendered(
        &draft().open(),
        &Filters::default(),
        view,
        shape,
        Format::Table,
        None,
    )
}

fn folded_with(filters: Filters) -> String {
    let mut output = Vec::new();
    export::folded(
        &Selection::new(&draft().open(), &filters, Apart::Nothing).unwrap(),
        true,
        &mut output,
    )
    .unwrap();
    String::from_utf8(output).unwrap()
}

#[test]
fn tables() {
    let plain = ["process", "thread", "cpu", "module", "hotspot", "tree"]
        .map(|view| table(view, Shape::default()));
    let shaped = [
        table(
            "hotspot",
            Shape {
                by: By::File,
                ..Shape::default()
            },
        ),
        table(
            "hotspot",
            Shape {
                by: By::Line,
                sort: Sort::Total,
                limit: Some(4),
                ..Shape::default()
            },
        ),
        table(
            "tree",
            Shape {
                reverse: true,
                min_percent: 10.0,
                ..Shape::default()
            },
        ),
    ];
    insta::assert_snapshot!([plain.join("\n"), shaped.join("\n")].join("\n"));
}

#[test]
fn a_narrow_terminal_loses_asides_before_names() {
    let at = |width| {
        rendered(
            &draft().open(),
            &Filters::default(),
            "hotspot",
            Shape {
                limit: Some(4),
                ..Shape::default()
            },
            Format::Table,
            Some(width),
        )
    };
    insta::assert_snapshot!([at(90), at(64), at(40), at(34)].join("\n"));
}

#[test]
fn json_and_csv_have_the_same_fields() {
    let data = |format| {
        rendered(
            &draft().open(),
            &Filters::default(),
            "hotspot",
            Shape {
                limit: Some(2),
                ..Shape::default()
            },
            format,
            None,
        )
    };
    insta::assert_snapshot!(data(Format::Json) + &data(Format::Csv));
}

#[test]
fn inlining_focus_and_hiding() {
    let pattern = |text: &str| vec![text.parse().unwrap()];
    let focused = || Filters {
        focus: pattern("parse"),
        ..Filters::default()
    };
    insta::assert_snapshot!(
        [
            folded_with(focused()),
            folded_with(Filters {
                inline: Inline::All,
                threads: pattern("main"),
                ..focused()
            }),
            folded_with(Filters {
                inline: Inline::None,
                hide: pattern("parse"),
                ..focused()
            }),
        ]
        .join("\n")
    );
}

#[test]
fn every_shortcoming_is_told_with_its_remedy() {
    let mut draft = draft();
    (
        draft.progress.lost,
        draft.progress.throttled,
        draft.progress.finished,
        draft.header.run.kernel_refused,
    ) = (12, 2, false, true);
    let profile = draft.open();
    let told = |filters| {
        format!(
            "{:#?}",
            advise(
                &Selection::new(&profile, &filters, Apart::Nothing).unwrap(),
                Shows::STACKS
            )
        )
    };
    insta::assert_snapshot!(told(Filters::default()));
    assert!(
        told(Filters {
            cpus: vec![7],
            ..Filters::default()
        })
        .contains("--cpu 7 matches nothing; there is: 0, 1")
    );
    assert!(
        told(Filters {
            times: vec!["..50ms".parse().unwrap()],
            ..Filters::default()
        })
        .contains("only 50 samples")
    );
    assert!(
        told(Filters {
            cpus: vec![1],
            focus: vec!["main".parse().unwrap()],
            ..Filters::default()
        })
        .contains("all the filters together")
    );
}

#[test]
fn ratios_need_enough_samples_and_multiplexed_events_are_scaled() {
    let mut draft = Draft::new(&["cycles", "instructions", "branches", "branch-misses"]);
    for (event, [slow, fast, rare]) in
        (0..).zip([[400, 100, 20], [100, 200, 40], [200, 200, 10], [30, 2, 1]])
    {
        draft
            .add("main", event, None, &["slow:1"], slow)
            .add("main", event, None, &["fast:1"], fast)
            .add("main", event, None, &["rare:1"], rare);
    }
    draft.progress.counts = [100, 100, 50, 100]
        .map(|running| Count {
            value: 1,
            wanted: 100,
            running,
            skipped: 0,
        })
        .into();
    let profile = draft.open();
    insta::assert_snapshot!(rendered(
        &profile,
        &Filters::default(),
        "hotspot",
        Shape::default(),
        Format::Table,
        None
    ));
    let told = format!(
        "{:?}",
        advise(
            &Selection::new(&profile, &Filters::default(), Apart::Nothing).unwrap(),
            Shows::LINES
        )
    );
    assert!(
        told.contains("branches was multiplexed") && told.contains("skid"),
        "{told}"
    );
}

#[test]
fn the_flame_graph_adapter_defeats_each_trap_and_colours_by_origin() {
    let mut draft = Draft::new(&["cpu-clock"]);
    for stack in [
        &["foo"][..],
        &["foo::bar"],
        &["foo", "baz"],
        &["a; b 7"],
        &["x\x07&"],
        &["libc.so.6!foo"],
        &["[kernel]!foo"],
    ] {
        draft.add("main", 0, None, stack, 10);
    }
    let profile = draft.open();
    let draw = || {
        let mut svg = Vec::new();
        flamegraph(
            &Selection::new(&profile, &Filters::default(), Apart::Nothing).unwrap(),
            false,
            &mut svg,
        )
        .unwrap();
        String::from_utf8(svg).unwrap()
    };
    let svg = draw();
    assert_eq!(svg, draw());
    let document = roxmltree::Document::parse_with_options(
        &svg,
        roxmltree::ParsingOptions {
            allow_dtd: true,
            ..Default::default()
        },
    )
    .unwrap();
    let titles = document
        .descendants()
        .filter(|node| node.has_tag_name("title"));
    let frames = titles.map(|title| {
        format!(
            "{} {}",
            title.text().unwrap(),
            title.next_sibling().unwrap().attribute("fill").unwrap()
        )
    });
    insta::assert_snapshot!(
        frames
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect::<Vec<_>>()
            .join("\n")
    );
}

#[test]
fn the_critical_path_is_the_costliest_stack_once_recursion_is_folded() {
    let mut draft = Draft::new(&["cpu-clock"]);
    for leaf in ["a", "b", "c", "d"] {
        draft.add("main", 0, None, &["main", "wide", leaf], 14);
    }
    draft
        .add("main", 0, None, &["main", "narrow", "deep"], 10)
        .add("main", 0, None, &["main", "narrow", "deep", "deep"], 10);
    let csv = rendered(
        &draft.open(),
        &Filters::default(),
        "critical-path",
        Shape::default(),
        Format::Csv,
        None,
    );
    let steps: Vec<_> = csv
        .lines()
        .skip(1)
        .map(|line| {
            line.split(',')
                .skip(1)
                .take(3)
                .collect::<Vec<_>>()
                .join(" ")
        })
        .collect();
    assert_eq!(steps, ["main app 0", "narrow app 0", "deep app 20"]);
}

#[test]
fn the_call_graph_counts_recursion_once() {
    let of_parse = || Shape {
        function: vec!["parse".parse().unwrap()],
        ..Shape::default()
    };
    let tables = [
        table("callers", of_parse()),
        table("call-site", of_parse()),
        table("critical-path", Shape::default()),
    ];
    insta::assert_snapshot!(tables.join("\n"));
}

#[test]
fn the_first_tiny_periods_of_a_counter_are_no_whole_samples() {
    let whole_samples = |event| {
        let mut draft = Draft::new(&[event]);
        draft
            .add("main", 0, None, &["main"], 20)
            .add("main", 0, None, &["_start"], 500)
            .reweigh(500, 40);
        let profile = draft.open();
        let total = Selection::new(&profile, &Filters::default(), Apart::Nothing)
            .unwrap()
            .total();
        assert_eq!((total.samples, total.weight), (520, 20_020_000));
        total.whole_samples()
    };
    assert_eq!(
        (whole_samples("cycles"), whole_samples("cpu-clock")),
        (20, 520)
    );
}
