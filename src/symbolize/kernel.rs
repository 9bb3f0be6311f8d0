//! Names the running kernel's code, modules and BPF programs included.

use std::fs;
use std::ops::Range;

use super::Level;
use super::kallsyms::{Kallsyms, is_marker, named, unnamed};
use super::kernel_lookup::Lookup;
use crate::address::RuntimeAddress;
use crate::profile::{Module, ModuleKind};

/// The kernel's addresses change with each boot, so the boot's id is its identity.
pub fn kernel_module() -> Module {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Module {
        build_id: boot.trim_ascii().to_vec(),
        ..Module::special(ModuleKind::Kernel)
    }
}

pub fn kernel_names_are_visible() -> bool {
    Kallsyms::open().is_visible()
}

/// Asks for each function where that is allowed, and otherwise reads the table.
pub struct RunningKernel {
    lookup: Option<Lookup>,
    /// Addresses come in order, so most are in the function of the one before.
    last: (Range<u64>, Level),
    table: Kallsyms,
}

impl RunningKernel {
    pub fn open() -> Self {
        let mut table = Kallsyms::open();
        Self {
            lookup: table.is_visible().then(Lookup::new).flatten(),
            last: (0..0, unnamed()),
            table,
        }
    }

    pub fn resolve(&mut self, address: RuntimeAddress) -> Level {
        if !self.last.0.contains(&address.0) {
            let found = self
                .lookup
                .as_ref()
                .and_then(|lookup| interpret(&lookup.describe(address.0)?, address.0));
            self.last = found.unwrap_or_else(|| (0..0, self.table.resolve(address)));
        }
        self.last.1.clone()
    }

    pub fn describe(&self) -> String {
        self.table.describe()
    }
}

/// The extent and the name in an answer of [`Lookup`]. `None` if the table may know better.
fn interpret(answer: &[u8], address: u64) -> Option<(Range<u64>, Level)> {
    let mut words = str::from_utf8(answer).ok()?.split(' ');
    let Some((name, place)) = words.next()?.rsplit_once("+0x") else {
        return Some((0..0, unnamed()));
    };
    let (offset, size) = place.split_once("/0x")?;
    let start = address
        .checked_sub(u64::from_str_radix(offset, 16).ok()?)
        .filter(|_| !is_marker(name.as_bytes()))?;
    let end = start.checked_add(u64::from_str_radix(size, 16).ok()?)?;
    Some((
        start..end,
        named(name.as_bytes(), words.next().map(str::as_bytes)),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_gives_an_extent_a_name_and_a_module() {
        let (range, level) = interpret(b"xfs_iget.cold+0x8/0x20 [xfs]", 0x108).unwrap();
        assert_eq!(
            (range, level.function.name.to_string()),
            (0x100..0x120, "xfs_iget".into())
        );
        assert_eq!(level.file.unwrap().to_string(), "[xfs]");
        assert!(
            !interpret(b"0xffffffffa0000000", 0)
                .unwrap()
                .1
                .function
                .named
        );
        assert!(interpret(b"_stext+0x0/0x10", 0x100).is_none());
    }

    #[test]
    #[ignore = "needs root, BPF and Linux 5.13"]
    fn asking_agrees_with_the_table() {
        let mut asked = RunningKernel {
            table: Kallsyms::at("/nowhere".as_ref()),
            ..RunningKernel::open()
        };
        let text = fs::read_to_string(super::super::kallsyms::PATH).unwrap();
        let lines: Vec<_> = text
            .lines()
            .take_while(|line| !line.ends_with(" _etext"))
            .collect();
        let (mut table, mut compared) = (Kallsyms::open(), 0);
        for neighbours in lines.windows(3).step_by(7) {
            let [before, start, end] =
                [0, 1, 2].map(|at| u64::from_str_radix(&neighbours[at][..16], 16).unwrap());
            for address in [start, end.saturating_sub(1)].map(RuntimeAddress) {
                let read = table.resolve(address).function;
                // Of several names for one function, the two may prefer different ones.
                if read.named && before < start && start < end {
                    assert_eq!(asked.resolve(address).function, read, "{}", neighbours[1]);
                    compared += 1;
                }
            }
        }
        assert!(compared > 1000, "{compared}");
    }
}
