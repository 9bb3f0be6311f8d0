//! D's linker names: `_D4shop4Cart5grindMFlZv` is `shop.Cart.grind`.
//!
//! Types and template arguments are read only to get past them, since a nested function's name
//! follows the parameters of the one around it.

/// The grammar needs lookahead, so a crafted name could take for ever, or all of the stack.
const MOST_STEPS: u32 = 20_000;
const DEEPEST: u32 = 100;

pub fn demangle(symbol: &str) -> Option<String> {
    let rest = symbol.strip_prefix("_D")?;
    if rest == "main" {
        return Some("D main".to_owned());
    }
    let mut parser = Parser {
        symbol,
        at: 2,
        steps: 0,
        depth: 0,
    };
    // An interface's entry point, which adjusts `this`. Each compiler has its own spelling.
    let is_thunk = ["Thn", "Ti", "T"].iter().any(|start| parser.eat(start));
    if is_thunk {
        parser.number()?;
        _ = parser.eat("_D") || parser.eat("_");
    }
    let path = parser.declaration()?.join(".");
    (parser.at == symbol.len()).then(|| match is_thunk {
        true => format!("thunk to {path}"),
        false => path,
    })
}

struct Parser<'a> {
    symbol: &'a str,
    at: usize,
    steps: u32,
    depth: u32,
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a [u8] {
        self.symbol.as_bytes().get(self.at..).unwrap_or_default()
    }

    fn next(&mut self) -> Option<u8> {
        let letter = *self.rest().first()?;
        self.at += 1;
        Some(letter)
    }

    fn eat(&mut self, text: &str) -> bool {
        let is_next = self.rest().starts_with(text.as_bytes());
        self.at += if is_next { text.len() } else { 0 };
        is_next
    }

    fn eat_all(&mut self, texts: &[&str]) {
        while texts.iter().any(|text| self.eat(text)) {}
    }

    fn take(&mut self, length: usize) -> Option<&'a str> {
        let text = self.symbol.get(self.at..self.at.checked_add(length)?)?;
        self.at += length;
        Some(text)
    }

    fn take_while(&mut self, holds: impl Fn(&u8) -> bool) -> Option<&'a str> {
        self.take(self.rest().iter().take_while(|byte| holds(byte)).count())
    }

    fn number(&mut self) -> Option<usize> {
        self.take_while(u8::is_ascii_digit)?.parse().ok()
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.steps += 1;
        self.depth += 1;
        let is_in_bounds = self.steps < MOST_STEPS && self.depth < DEEPEST;
        let result = is_in_bounds.then(|| read(self)).flatten();
        self.depth -= 1;
        result
    }

    /// Consumes nothing unless `read` succeeds.
    fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let start = self.at;
        let result = read(self);
        if result.is_none() {
            self.at = start;
        }
        result
    }

    /// The position that a `Q` refers back to. The distance is in base 26, and its last digit is in
    /// lower case.
    fn reference(&mut self) -> Option<usize> {
        let (origin, mut distance) = (self.at, 0_usize);
        self.eat("Q").then_some(())?;
        loop {
            let digit = self.next().filter(u8::is_ascii_alphabetic)?;
            let value = usize::from(digit.to_ascii_lowercase() - b'a');
            distance = distance.checked_mul(26)?.checked_add(value)?;
            if digit.is_ascii_lowercase() {
                return origin.checked_sub(distance);
            }
        }
    }

    fn identifier(&mut self) -> Option<&'a str> {
        let Some(earlier) = self.attempt(Self::reference) else {
            return if self.eat("0") {
                Some("")
            } else {
                self.number().and_then(|length| self.take(length))
            };
        };
        let after = std::mem::replace(&mut self.at, earlier);
        let name = self.number().and_then(|length| self.take(length));
        self.at = after;
        name
    }

    fn is_at_name(&mut self) -> bool {
        let start = self.at;
        let found = self.eat("__T") || self.eat("__U") || self.identifier().is_some();
        self.at = start;
        found
    }

    /// A qualified name and its type.
    fn declaration(&mut self) -> Option<Vec<&'a str>> {
        let path = self.path()?;
        if !self.eat("Z") {
            self.eat("M");
            self.skip_type()?;
        }
        (!path.is_empty()).then_some(path)
    }

    fn path(&mut self) -> Option<Vec<&'a str>> {
        let (mut path, mut template) = (Vec::new(), None);
        loop {
            let is_instance = self.eat("__T") || self.eat("__U");
            let name = self.nested(Self::identifier)?;
            if is_instance {
                self.skip_template_arguments()?;
            }
            // A function template holds a function of its own name, and `__S1` is only a scope.
            let is_scope = name
                .strip_prefix("__S")
                .is_some_and(|number| number.parse::<u32>().is_ok());
            if !name.is_empty() && !is_scope && template != Some(name) {
                path.push(name);
            }
            template = is_instance.then_some(name);
            self.attempt(|parser| {
                parser.eat_all(&["M", "x", "y", "O", "Ng"]);
                parser.skip_signature()?;
                parser.is_at_name().then_some(())
            });
            if !self.is_at_name() {
                return Some(path);
            }
        }
    }

    /// A function's type, without what it returns.
    fn skip_signature(&mut self) -> Option<()> {
        self.next().filter(|linkage| b"FUWRY".contains(linkage))?;
        self.eat_all(&["Na", "Nb", "Nc", "Nd", "Ne", "Nf", "Ni", "Nj", "Nl", "Nm"]);
        self.skip_parameters()
    }

    fn skip_parameters(&mut self) -> Option<()> {
        while !["X", "Y", "Z"].iter().any(|end| self.eat(end)) {
            self.eat_all(&["M", "Nk", "I", "J", "K", "L"]);
            self.skip_type()?;
        }
        Some(())
    }

    fn skip_type(&mut self) -> Option<()> {
        self.nested(|parser| {
            parser.eat_all(&["x", "y", "O", "Ng", "Nh", "A", "P", "D"]);
            if ["Nn", "zi", "zk"].iter().any(|basic| parser.eat(basic)) {
                return Some(());
            }
            match parser.rest().first()? {
                b'Q' => return parser.reference().map(drop),
                b'F' | b'U' | b'W' | b'R' | b'Y' => {
                    parser.skip_signature()?;
                    return parser.skip_type();
                }
                _ => {}
            }
            match parser.next()? {
                b'a'..=b'w' => Some(()),
                b'G' => parser.number().and_then(|_| parser.skip_type()),
                b'H' => parser.skip_type().and_then(|()| parser.skip_type()),
                b'C' | b'S' | b'E' | b'T' => parser.path().map(drop),
                b'B' => match parser.number() {
                    Some(count) => (0..count).try_for_each(|_| parser.skip_type()),
                    None => parser.skip_parameters(),
                },
                _ => None,
            }
        })
    }

    fn skip_template_arguments(&mut self) -> Option<()> {
        while !self.eat("Z") {
            self.eat("H");
            self.nested(|parser| match parser.next()? {
                b'T' => parser.skip_type(),
                b'V' => {
                    let is_map = parser.rest().starts_with(b"H");
                    parser.skip_type()?;
                    parser.skip_value(is_map)
                }
                b'S' if parser.eat("_D") => parser.declaration().map(drop),
                b'S' => parser.path().map(drop),
                b'X' => parser.identifier().map(drop),
                _ => None,
            })?;
        }
        Some(())
    }

    fn skip_value(&mut self, is_map: bool) -> Option<()> {
        self.nested(|parser| match parser.next()? {
            b'n' => Some(()),
            b'i' | b'N' => parser.take_while(u8::is_ascii_digit).map(drop),
            b'e' => parser.skip_float(),
            b'c' => {
                parser.skip_float()?;
                parser.eat("c").then(|| parser.skip_float())?
            }
            b'a' | b'w' | b'd' => {
                let length = parser.number()?.checked_mul(2)?;
                parser.eat("_").then(|| parser.take(length))?.map(drop)
            }
            b'A' | b'S' => {
                let count = parser.number()?.checked_mul(1 + usize::from(is_map))?;
                (0..count).try_for_each(|_| parser.skip_value(false))
            }
            b'f' if parser.eat("_D") => parser.declaration().map(drop),
            _ => None,
        })
    }

    fn skip_float(&mut self) -> Option<()> {
        if ["NAN", "INF", "NINF"].iter().any(|word| self.eat(word)) {
            return Some(());
        }
        self.eat("N");
        self.take_while(u8::is_ascii_hexdigit)?;
        self.eat("P").then_some(())?;
        self.eat("N");
        self.number().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_their_types_and_template_arguments() {
        let cases = [
            ("_Dmain", "D main"),
            ("_D4shop4Cart5grindMFlZv", "shop.Cart.grind"),
            ("_D4shop5outerFiZ5innerMFNaNbZi", "shop.outer.inner"),
            ("_D4shop__T4fillTiVii3ZQmFNaiZv", "shop.fill"),
            ("_D4shop__T3BoxTAyaZQj3putMxFQoZv", "shop.Box.put"),
            ("_D4shop3addFSQl4CartMPiZv", "shop.add"),
            ("_D4shop__T3sayVAyaa2_6869ZQqFZv", "shop.say"),
            ("_DThn16_4shop4Cart5grindMFZv", "thunk to shop.Cart.grind"),
        ];
        for (symbol, name) in cases {
            assert_eq!(demangle(symbol).as_deref(), Some(name), "{symbol}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        let deep = format!("_D1aF{}", "HF".repeat(100_000));
        let slow = format!("_D1aF{}", "S1aF".repeat(40));
        for symbol in [
            "_DYNAMIC",
            "_D3foo",
            "_D9fooFZv",
            "_D1éFZv",
            "_DQaFZv",
            &deep,
            &slow,
        ] {
            assert_eq!(demangle(symbol), None);
        }
    }
}
