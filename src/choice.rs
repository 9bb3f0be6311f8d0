//! Settings that are chosen by name, whatever reads that name.

pub struct Choice<T> {
    pub value: T,
    pub name: &'static str,
    pub aliases: &'static [&'static str],
    /// One line, or empty.
    pub help: &'static str,
}

impl<T> Choice<T> {
    pub const fn new(value: T, name: &'static str, help: &'static str) -> Self {
        Self {
            value,
            name,
            aliases: &[],
            help,
        }
    }
}

pub trait Choices: Sized {
    fn choices() -> Vec<Choice<Self>>;

    /// As a list for people.
    fn names() -> String {
        Vec::from_iter(Self::choices().iter().map(|choice| choice.name)).join(", ")
    }

    /// Case doesn't matter.
    fn named(name: &str) -> Option<Self> {
        let is_it = |choice: &Choice<Self>| {
            [choice.name]
                .iter()
                .chain(choice.aliases)
                .any(|known| known.eq_ignore_ascii_case(name))
        };
        Self::choices()
            .into_iter()
            .find(is_it)
            .map(|choice| choice.value)
    }
}
