//! Reads what a process was started with, or the title that it has written over that.

use std::ffi::CStr;
use std::fs::File;
use std::io::Read;

use super::proc;
use crate::records::Record;
use crate::text::Text;

/// A linker's can be megabytes long.
const LONGEST: usize = 4096;

/// How long after one reading of a busy process the next is due, in nanoseconds: at first, and at
/// most. A server's child takes its title within moments, and may change it at any time.
const FIRST_PAUSE: u64 = 2_000_000;
const LONGEST_PAUSE: u64 = 1_000_000_000;

/// When to read a process's command line again.
#[derive(Clone, Copy, Default)]
pub struct Schedule {
    due: u64,
    pause: u64,
}

impl Schedule {
    pub fn is_due(&self, now: u64) -> bool {
        now >= self.due
    }

    pub fn note_reading(&mut self, now: u64) {
        self.pause = (4 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.due = now.saturating_add(self.pause);
    }
}

/// `None` if it has none: it is the kernel's, has ended, or is in the middle of an exec.
pub fn arguments_of(tid: i32) -> Option<Text> {
    let mut bytes = Vec::with_capacity(LONGEST + 1);
    let file = File::open(format!("/proc/{tid}/cmdline")).ok()?;
    file.take(LONGEST as u64 + 1).read_to_end(&mut bytes).ok()?;
    tidy(&bytes)
}

/// With its parent, for a process whose fork wasn't seen.
pub fn describe(tid: i32) -> Record<'static> {
    Record::Command {
        arguments: arguments_of(tid).unwrap_or_default(),
        parent: proc::parent_of(tid),
    }
}

/// A title is padded with NULs or spaces to the room that the arguments had.
fn tidy(bytes: &[u8]) -> Option<Text> {
    let end = bytes.iter().rposition(|byte| !b"\0 ".contains(byte))? + 1;
    Some(match end > LONGEST {
        true => [&bytes[..LONGEST], "…".as_bytes()].concat().into(),
        false => bytes[..end].into(),
    })
}

/// Finds them in a copy of a main thread's stack that begins at `sp`. That serves for a process
/// that ended before it could be asked.
///
/// The kernel puts at the top: their number, a pointer to each and a null, the same for the
/// variables, the auxiliary vector, and the strings. A copy can end a few bytes short of the top.
/// It also ends at a page that was never touched, and the random gap below the strings holds one
/// for about a quarter of all processes.
pub fn arguments_on_stack(sp: u64, stack: &[u8]) -> Option<Text> {
    let page_size = [nix::libc::AT_PAGESZ, crate::machine::page_size() as u64];
    let aligned = stack.get(sp.wrapping_neg() as usize % 8..)?;
    let words = Vec::from_iter(
        aligned
            .as_chunks()
            .0
            .iter()
            .map(|word| u64::from_ne_bytes(*word)),
    );
    let mut at = words.windows(2).rposition(|pair| pair == page_size)?;
    // No type of the vector is 0, and no address as low as they are.
    while (1..256).contains(words.get(at.checked_sub(2)?)?) {
        at -= 2;
    }
    let end = words[..at - 1].iter().rposition(|&word| word == 0)?;
    let count = (1..end).find(|&count| words[end - count - 1] == count as u64)?;
    let (mut arguments, mut next) = (Vec::new(), words[end - count]);
    for &address in &words[end - count..end] {
        let rest = stack.get(usize::try_from(address.checked_sub(sp)?).ok()?..);
        let argument = CStr::from_bytes_until_nul(rest.filter(|_| address == next)?).ok()?;
        arguments.extend(argument.to_bytes_with_nul());
        next += argument.count_bytes() as u64 + 1;
    }
    tidy(&arguments)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::RuntimeAddress;

    #[test]
    fn our_own_stack_has_what_proc_says() {
        let us = std::process::id() as i32;
        let stack = proc::all_mappings(us)
            .into_iter()
            .find(|map| map.path.bytes() == b"[stack]");
        let (stack, mut buffer) = (stack.unwrap(), Vec::new());
        let sp = stack.start.0 + 4;
        let copy = proc::read_memory(
            us,
            RuntimeAddress(sp),
            stack.length as usize - 4,
            &mut buffer,
        );
        let copy = copy.unwrap();
        assert_eq!(
            arguments_on_stack(sp, copy),
            Some(arguments_of(us).unwrap())
        );
        assert_eq!(
            arguments_on_stack(sp, &copy[..copy.len() - 60]),
            arguments_of(us)
        );
        let first = arguments_of(us).unwrap().bytes().to_vec();
        let at = copy
            .windows(first.len())
            .position(|part| part == first)
            .unwrap();
        assert_eq!(arguments_on_stack(sp, &copy[..at + 3]), None);
    }

    #[test]
    fn padding_goes_and_a_long_line_is_cut() {
        assert_eq!(
            tidy(b"postgres: writer  \0\0"),
            Some("postgres: writer".into())
        );
        assert_eq!(tidy(b"\0"), None);
        assert!(
            tidy(&[b'x'; LONGEST + 1])
                .unwrap()
                .to_string()
                .ends_with("x…")
        );
    }
}
