//! Lets clap read, list and complete a setting that is chosen by name.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use crate::choice::{Choice, Choices};

pub fn choose<T: Choices + Clone + Send + Sync + 'static>() -> impl TypedValueParser<Value = T> {
    let value = |Choice {
                     name,
                     aliases,
                     help,
                     ..
                 }| {
        let value = PossibleValue::new(name).aliases(aliases);
        if help.is_empty() {
            value
        } else {
            value.help(help)
        }
    };
    PossibleValuesParser::new(T::choices().into_iter().map(value))
        .try_map(|name| T::named(&name).ok_or("it is unknown"))
}
