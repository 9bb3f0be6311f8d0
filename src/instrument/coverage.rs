//! Which of a module's functions are counted, and why some can't be.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    AllFunctions,
    Exports,
    #[default]
    Minimal,
}

impl Level {
    pub const ALL: [Self; 3] = [Self::AllFunctions, Self::Exports, Self::Minimal];

    pub fn name(self) -> &'static str {
        match self {
            Self::AllFunctions => "all-functions",
            Self::Exports => "exports",
            Self::Minimal => "minimal",
        }
    }
}

/// Why a function was left alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Obstacle {
    TooShort,
    JumpedInto,
    #[default]
    Unmovable,
}

impl Obstacle {
    pub fn reason(self) -> &'static str {
        match self {
            Self::TooShort => "it is shorter than a jump, with no padding near",
            Self::JumpedInto => "other code jumps into its first bytes",
            Self::Unmovable => "its first instructions can't be moved",
        }
    }
}
