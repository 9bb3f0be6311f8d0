//! What the user should see while a search for names keeps them waiting.

pub enum Notice<'a> {
    /// Replaces the last progress; empty when there is no more.
    Progress(&'a str),
    Warning(&'a str),
}

pub type Announce = fn(Notice<'_>);
