//! Writes a JSON object piece by piece, so that a long list is never held whole.

use std::io::{self, Write};

use serde::Serialize;

use crate::views::render::write_json;

pub struct Object<'a> {
    output: &'a mut dyn Write,
    is_empty: bool,
}

pub fn object(
    output: &mut dyn Write,
    fill: impl FnOnce(&mut Object<'_>) -> io::Result<()>,
) -> io::Result<()> {
    output.write_all(b"{")?;
    fill(&mut Object {
        output,
        is_empty: true,
    })?;
    output.write_all(b"}")
}

impl Object<'_> {
    fn name(&mut self, name: &str) -> io::Result<&mut dyn Write> {
        write!(
            self.output,
            "{}\"{name}\":",
            if std::mem::take(&mut self.is_empty) {
                ""
            } else {
                ","
            }
        )?;
        Ok(self.output)
    }

    pub fn field(&mut self, name: &str, value: impl Serialize) -> io::Result<()> {
        write_json(&value, self.name(name)?)
    }

    /// Those of a JSON object.
    pub fn fields(&mut self, values: serde_json::Value) -> io::Result<()> {
        values
            .as_object()
            .into_iter()
            .flatten()
            .try_for_each(|(name, value)| self.field(name, value))
    }

    pub fn object(
        &mut self,
        name: &str,
        fill: impl FnOnce(&mut Object<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        object(self.name(name)?, fill)
    }

    pub fn list(&mut self, name: &str, items: impl Iterator<Item: Serialize>) -> io::Result<()> {
        self.list_with(name, items, |item, output| write_json(&item, output))
    }

    pub fn list_with<T>(
        &mut self,
        name: &str,
        items: impl Iterator<Item = T>,
        mut write: impl FnMut(T, &mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let output = self.name(name)?;
        output.write_all(b"[")?;
        for (index, item) in items.enumerate() {
            output.write_all(if index > 0 { b"," } else { b"" })?;
            write(item, output)?;
        }
        output.write_all(b"]")
    }
}
