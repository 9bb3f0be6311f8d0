//! A module and an address in; function, file, line and inline chain out.

#[cfg(test)]
mod agreement;
mod binary;
mod call_text;
mod debuginfod;
mod demangle;
mod download;
mod dwarf;
mod jit;
mod jit_entries;
mod kallsyms;
mod kernel;
mod kernel_lookup;
mod labels;
mod late;
mod listing;
mod module;
mod namer;
mod notice;
mod perf_map;
mod recorded_kernel;
mod regions;
mod schemes;
mod search;
mod sharing;
mod signature;
mod stabs;
mod symbolizer;
mod tail;
mod twins;

pub use binary::Binary;
pub use jit::{GeneratedCode, JitHome, MapOwner};
pub use kernel::{kernel_module, kernel_names_are_visible};
pub use late::fill_in;
pub use listing::Listing;
pub use namer::ModuleNamer;
pub use notice::Notice;
pub use recorded_kernel::RecordedKernel;
pub use search::Search;
pub use symbolizer::Symbolizer;

use std::rc::Rc;

use crate::profile::Particulars;
use crate::text::Text;

/// One level of an inline chain, before its parts are given ids.
#[derive(Clone, Debug)]
struct Level {
    function: Rc<Identity>,
    file: Option<Rc<Text>>,
    /// 0 is unknown.
    line: u32,
}

/// What is known of one address.
#[derive(Default)]
struct Named {
    /// Innermost first.
    chain: Vec<Level>,
    called: Option<Called>,
}

/// A [`crate::profile::Callee`], before its parts are given ids.
struct Called {
    code: Rc<Identity>,
    function: Rc<Identity>,
    has_its_lines: bool,
}

/// What tells a function from the others of its module. See [`crate::profile::Function`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Identity {
    name: Text,
    file: Option<Rc<Text>>,
    line: u32,
    variant: u32,
    named: bool,
    particulars: Particulars,
}

impl Level {
    /// A function of which only a name is known.
    fn bare(name: impl Into<Text>, named: bool) -> Self {
        Self {
            function: Rc::new(Identity {
                name: name.into(),
                named,
                ..Identity::default()
            }),
            file: None,
            line: 0,
        }
    }
}
