//! The page of `sampler html`: the files of `web/`, and the profile packed into one deflated,
//! base64-encoded blob.
//!
//! No name ever appears in the page's markup. `web/profile.js` unpacks the blob, and is the other
//! half of its format.

mod code;
mod samples;
mod spans;
mod stalls;
mod tables;

use std::io::Write;

use anyhow::Result;
use base64::Engine;

pub use self::code::Wanted;
pub use self::tables::Remarks;
use crate::query::Selection;
use crate::symbolize::Search;

const TEMPLATE: &str = include_str!("../../../web/page.html");
const STYLE: &str = include_str!("../../../web/page.css");

macro_rules! modules {
    ($($name:literal),*) => { [$(include_str!(concat!("../../../web/", $name, ".js"))),*] };
}

/// Each after those that it imports. They end up in one scope, so their top-level names have to
/// differ.
const MODULES: &[&str] = &modules![
    "format",
    "dom",
    "call-tree",
    "spans",
    "profile",
    "state",
    "tally",
    "rows",
    "calls",
    "lines",
    "canvas",
    "table",
    "columns",
    "filters",
    "tracks",
    "lanes",
    "timeline",
    "lists",
    "requests",
    "summary",
    "trees",
    "flame",
    "source",
    "sidebar",
    "keys",
    "main"
];

pub struct Page {
    blob: Vec<u8>,
    /// How many functions have source text in it.
    pub with_source: usize,
}

impl Page {
    pub fn new(
        selection: &Selection<'_>,
        remarks: &Remarks<'_>,
        wanted: &Wanted<'_>,
        search: &Search,
    ) -> Result<Self> {
        let spans = spans::Spans::new(selection)?;
        let packed = samples::pack(selection, &spans, wanted.with_idle)?;
        let code = code::gather(
            selection,
            packed.items.iter().filter_map(|item| item.frame()),
            wanted,
            search,
        );
        let tables = serde_json::to_vec(&tables::describe(
            selection,
            remarks,
            wanted,
            &packed,
            &code,
            spans.table,
        )?)?;
        let mut packer =
            flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
        [
            &(tables.len() as u32).to_le_bytes()[..],
            &tables,
            &packed.columns,
        ]
        .iter()
        .try_for_each(|part| packer.write_all(part))?;
        Ok(Self {
            blob: packer.finish()?,
            with_source: code.with_source,
        })
    }

    pub fn write(&self, output: &mut dyn Write) -> std::io::Result<()> {
        let (style, script, blob) = (
            STYLE,
            script(),
            base64::prelude::BASE64_STANDARD.encode(&self.blob),
        );
        let mut rest = TEMPLATE;
        for (mark, content) in [
            ("/* style */", style),
            ("<!-- profile -->", &blob),
            ("/* script */", &script),
        ] {
            let (before, after) = rest.split_once(mark).unwrap_or((rest, ""));
            write!(output, "{before}{content}")?;
            rest = after;
        }
        output.write_all(rest.as_bytes())
    }
}

/// Joins the modules by dropping their imports. An inline module may export, although nothing can
/// import from it.
fn script() -> String {
    let mut is_import = false;
    let is_kept = |line: &&str| {
        let is_dropped = is_import || line.starts_with("import ");
        is_import = is_dropped && !line.trim_end().ends_with(';');
        !is_dropped
    };
    MODULES
        .iter()
        .flat_map(|module| module.split_inclusive('\n'))
        .filter(is_kept)
        .collect()
}
