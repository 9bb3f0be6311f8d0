//! What is known of a process's life, and how much of that the segment has.

use super::segment::Segment;
use crate::profile::{Life, LifeRow};
use crate::text::Text;

#[derive(Clone, Default)]
pub struct Lifetime {
    pub ppid: i32,
    /// On the records' clock; 0 if that was before the recording.
    pub began: u64,
    pub threads: u32,
    /// It has made no exec since its fork.
    pub is_fork: bool,
    command: Text,
    is_inherited: bool,
    /// The segment's latest row, with the command line that it has.
    written: Option<Life>,
}

impl Lifetime {
    /// That of a child.
    pub fn forked(&self, parent: i32, time: u64) -> Self {
        Self {
            ppid: parent,
            began: time,
            is_fork: true,
            command: self.command.clone(),
            is_inherited: true,
            ..Self::default()
        }
    }

    /// That of the next program of the same pid.
    pub fn next(&self, began: u64) -> Self {
        Self {
            ppid: self.ppid,
            began,
            ..Self::default()
        }
    }

    pub fn is_written(&self) -> bool {
        self.written.is_some()
    }

    /// A title like `postgres: app db [local] UPDATE` ends with what the process is doing just
    /// then, so only the words that it has in common with the last one are kept.
    pub fn set_command(&mut self, command: &Text) {
        let words = |text: &Text| {
            let is_title = !text.bytes().contains(&0);
            let words = text
                .bytes()
                .split(|&byte| byte == b' ')
                .filter(|_| is_title);
            Vec::from_iter(words.map(<[u8]>::to_vec))
        };
        let (mut old, new) = (words(&self.command), words(command));
        old.truncate(
            std::iter::zip(&old, &new)
                .take_while(|(old, new)| old == new)
                .count(),
        );
        // A fork has its parent's title until it takes one of its own.
        let was_inherited = self.is_inherited;
        self.is_inherited &= *command == self.command;
        self.command = match old.len() >= 3 && !was_inherited {
            true => old.join(&b' ').into(),
            false => command.clone(),
        };
    }

    /// Adds a row, if that would tell anything new. `process` has what isn't kept here.
    pub fn write(&mut self, serial: u64, process: Life, end: Option<u64>, segment: &mut Segment) {
        let life = Life {
            ppid: self.ppid,
            command: self.command.clone(),
            start: segment.since_start(self.began),
            end: end.map(|time| segment.since_start(time)),
            threads: self.threads,
            ..process
        };
        let earlier = self.written.replace(life.clone());
        if earlier.as_ref() == Some(&life) {
            return;
        }
        let is_known = earlier.is_some_and(|earlier| earlier.command == life.command);
        let command = if is_known {
            Text::default()
        } else {
            life.command.clone()
        };
        let length = command.bytes().len();
        segment.push_with_text(
            LifeRow {
                serial,
                life: Life { command, ..life },
            },
            length,
        );
    }

    pub fn forget_segment(&mut self) {
        self.written = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn titles_are_cut_to_what_they_share() {
        let mut server = Lifetime::default();
        server.set_command(&"postgres\0-D\0data".into());
        let mut backend = server.forked(1, 5);
        let mut after = |title: &str| {
            backend.set_command(&title.into());
            backend.command.to_string()
        };
        assert_eq!(
            after("postgres: app db [local] idle"),
            "postgres: app db [local] idle"
        );
        assert_eq!(
            after("postgres: app db [local] UPDATE waiting"),
            "postgres: app db [local]"
        );
        assert_eq!(
            after("postgres: app db [local] idle"),
            "postgres: app db [local]"
        );
        assert_eq!(after("another title"), "another title");
    }
}
