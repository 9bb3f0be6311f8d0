//! Names from a profiled program: kept as bytes, and made harmless when they are shown.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Untrusted bytes. `Display` gives text that is safe in a terminal.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Text(Vec<u8>);

impl Text {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// What follows the last `/`.
    pub fn base_name(&self) -> Self {
        self.0
            .rsplit(|&byte| byte == b'/')
            .next()
            .unwrap_or_default()
            .into()
    }

    /// The bytes as a string, with those that aren't UTF-8 written `\xNN`. Control characters
    /// remain.
    pub fn decoded(&self) -> Cow<'_, str> {
        if let Ok(valid) = str::from_utf8(&self.0) {
            return Cow::Borrowed(valid);
        }
        let mut text = String::new();
        for chunk in self.0.utf8_chunks() {
            text.push_str(chunk.valid());
            for byte in chunk.invalid() {
                let _ = write!(text, "\\x{byte:02x}");
            }
        }
        Cow::Owned(text)
    }
}

impl<T: AsRef<[u8]>> From<T> for Text {
    fn from(bytes: T) -> Self {
        Self(bytes.as_ref().to_vec())
    }
}

/// A path or an argument as `Text`.
pub fn os_text(value: impl AsRef<OsStr>) -> Text {
    value.as_ref().as_bytes().into()
}

impl fmt::Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&printable(&self.decoded()))
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "\"{self}\"")
    }
}

/// Whether a character could steer a terminal, reorder the text around it, or invalidate XML.
pub fn is_hazardous(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        || matches!(character, '\u{fffe}' | '\u{ffff}')
}

/// Spells out every hazardous character, as `\x1b` or `\u{202e}`.
pub fn printable(text: &str) -> Cow<'_, str> {
    printable_except(text, &[])
}

/// Like [`printable`], for a destination that can hold the `kept` characters.
pub fn printable_except<'a>(text: &'a str, kept: &[char]) -> Cow<'a, str> {
    let escapes = |character: char| is_hazardous(character) && !kept.contains(&character);
    if !text.chars().any(escapes) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        let _ = match u32::from(character) {
            _ if !escapes(character) => safe.write_char(character),
            code @ ..0x80 => write!(safe, "\\x{code:02x}"),
            code => write!(safe, "\\u{{{code:x}}}"),
        };
    }
    Cow::Owned(safe)
}

/// A word as a shell would need it.
pub fn quoted(word: &Text) -> String {
    let (raw, word) = (word.bytes(), word.to_string());
    if word.as_bytes() != raw {
        return format!("$'{}'", raw.escape_ascii());
    }
    let is_plain = !word.is_empty()
        && word
            .chars()
            .all(|character| character.is_alphanumeric() || "-_./=:,+@%".contains(character));
    if is_plain {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Lower-case hexadecimal, as build ids are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_broken_characters_are_spelled_out() {
        assert_eq!(
            Text::from(b"a\x1b[2J\n\xe2\x82").to_string(),
            r"a\x1b[2J\x0a\xe2\x82"
        );
        assert_eq!(
            Text::from("\u{9b}x\u{202e}").to_string(),
            r"\u{9b}x\u{202e}"
        );
    }

    #[test]
    fn ordinary_text_is_untouched() {
        assert_eq!(Text::from("größe<[u8; 4]>").to_string(), "größe<[u8; 4]>");
        assert_eq!(
            Text::from("/usr/lib/libc.so.6").base_name().to_string(),
            "libc.so.6"
        );
    }
}
