//! Takes out of the name of generated code whatever its runtime makes up anew in each run.

/// What stands for such a part. As a glob, the name then finds the code in any run.
const ANY: char = '*';

/// A part that follows a fixed text.
struct Rule {
    after: &'static str,
    has: fn(&u8) -> bool,
    /// A shorter run of such characters is part of an ordinary name.
    least: usize,
}

const fn counter(after: &'static str) -> Rule {
    Rule {
        after,
        has: u8::is_ascii_digit,
        least: 1,
    }
}

const fn hash(after: &'static str) -> Rule {
    Rule {
        after,
        has: u8::is_ascii_hexdigit,
        least: 1,
    }
}

const fn random(after: &'static str) -> Rule {
    Rule {
        after,
        has: u8::is_ascii_alphanumeric,
        least: 6,
    }
}

const RULES: &[Rule] = &[
    // The JVM numbers these classes in the order of their first use.
    counter("$$Lambda$"),
    counter("$Proxy"),
    counter("jdk.proxy"),
    counter("GeneratedMethodAccessor"),
    counter("GeneratedConstructorAccessor"),
    counter("GeneratedSerializationConstructorAccessor"),
    // Before Java 15, a hash stands where a hidden class now has its address.
    counter("$$Lambda$*/"),
    counter("LambdaForm$MH/"),
    counter("LambdaForm$DMH/"),
    counter("LambdaForm$BMH/"),
    // Libraries that make classes.
    hash("CGLIB$$"),
    hash("ByGuice$$"),
    random("$ByteBuddy$"),
    random("$HibernateProxy$"),
    random("$MockitoMock$"),
    random("$auxiliary$"),
    counter("$eval"),
    // V8 names a method whose key is a symbol by that symbol's random hash.
    hash("symbol(hash "),
    hash("\" hash "),
    // .NET: compiled expressions, regular expressions, proxies and stubs.
    counter("lambda_method"),
    counter("::Regex"),
    counter("generatedProxy_"),
    counter("stub<"),
    // The traces of LuaJIT and PHP, and PostgreSQL's compiled expressions.
    counter("TRACE_"),
    counter("TRACE-"),
    counter("evalexpr_"),
    counter("evalexpr_*_"),
    counter("deform_"),
    counter("deform_*_"),
];

/// Which compiler got to a function by the time of a sample is a matter of timing.
const TIERS: &[&str] = &[
    "[QuickJitted]",
    "[MinOptJitted]",
    "[Optimized]",
    "[OptimizedTier1]",
    "[OptimizedTier1OSR]",
    "[InstrumentedTier]",
    "[InstrumentedTierOptimized]",
    "[Tier0]",
    "[Tier1]",
    "[PreJIT]",
    "[ReadyToRun]",
    "-liftoff",
    "-turbofan",
];

/// Julia ends each of these names with a counter.
const NUMBERED: &[&str] = &["julia_", "japi1_", "japi3_", "jfptr_", "jlcapi_"];

/// `is_on_both_sides` says that the name as it is occurs on both sides. An address in it is then
/// kept, as an emulator names code by the guest's addresses, but not a hidden class's: the JVM
/// gives the same one to different classes.
pub fn lasting_name(name: &str, is_on_both_sides: bool) -> String {
    let untiered = TIERS.iter().find_map(|tier| name.strip_suffix(tier));
    let mut name = untiered.unwrap_or(name).to_owned();
    let starts = if is_on_both_sides {
        &["/0x", ".0x", "+0x"][..]
    } else {
        &["0x"]
    };
    let addresses = starts.iter().map(|after| Rule {
        least: 6,
        ..hash(after)
    });
    addresses.for_each(|rule| rule.apply(&mut name));
    RULES.iter().for_each(|rule| rule.apply(&mut name));
    if !is_on_both_sides {
        name = without_long_numbers(&name);
    }
    match name.rsplit_once('_') {
        Some((stem, number))
            if NUMBERED.iter().any(|it| name.starts_with(it)) && number.parse::<u64>().is_ok() =>
        {
            format!("{stem}_{ANY}")
        }
        _ => name,
    }
}

/// For the runtimes that no rule knows: a word that looks like a hash, a pid or part of a UUID.
fn without_long_numbers(name: &str) -> String {
    let is_separator = |it: char| !it.is_ascii_alphanumeric();
    let (mut lasting, mut follows_number) = (String::new(), false);
    for with_separator in name.split_inclusive(is_separator) {
        let word = with_separator.trim_end_matches(is_separator);
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        let is_number = word.bytes().all(|it| it.is_ascii_hexdigit())
            && (digits >= 5 || word.len() >= if follows_number { 4 } else { 8 });
        if is_number {
            lasting.push(ANY);
        }
        lasting += &with_separator[if is_number { word.len() } else { 0 }..];
        follows_number = is_number && with_separator.ends_with('-');
    }
    lasting
}

impl Rule {
    fn apply(&self, name: &mut String) {
        if !name.contains(self.after) {
            return;
        }
        let mut pieces = name.split(self.after);
        let mut lasting = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let length = piece.bytes().take_while(self.has).count();
            let rest = &piece[length..];
            lasting += self.after;
            if length >= self.least && !rest.starts_with(char::is_alphanumeric) {
                lasting.push(ANY);
                lasting += rest;
            } else {
                lasting += piece;
            }
        }
        *name = lasting;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_runs_names_for_the_same_code_become_one() {
        let cases = [
            [
                "App$$Lambda$14/0x00007f3c44000a08.apply",
                "App$$Lambda$9/0x00007fa1b8001218.apply",
                "App$$Lambda$*/0x*.apply",
            ],
            [
                "App$$Lambda/0x00007f3c44000a08.run",
                "App$$Lambda/0x000000080010c000.run",
                "App$$Lambda/0x*.run",
            ],
            [
                "App$$Lambda$1/471910020.run",
                "App$$Lambda$2/531885035.run",
                "App$$Lambda$*/*.run",
            ],
            [
                "jdk.proxy2.$Proxy12.get",
                "jdk.proxy1.$Proxy7.get",
                "jdk.proxy*.$Proxy*.get",
            ],
            [
                "Shop$$EnhancerBySpringCGLIB$$1a2b3c.buy",
                "Shop$$EnhancerBySpringCGLIB$$ffe01.buy",
                "Shop$$EnhancerBySpringCGLIB$$*.buy",
            ],
            [
                "symbol(\"step\" hash 2f1a09)",
                "symbol(\"step\" hash 11c)",
                "symbol(\"step\" hash *)",
            ],
            [
                "int32 [app] P::Sum(int32)[QuickJitted]",
                "int32 [app] P::Sum(int32)[OptimizedTier1]",
                "int32 [app] P::Sum(int32)",
            ],
            [
                "object dynamicClass::lambda_method12(Closure)[Optimized]",
                "object dynamicClass::lambda_method3(Closure)[Optimized]",
                "object dynamicClass::lambda_method*(Closure)",
            ],
            ["JS:mix-3-liftoff", "JS:mix-3-turbofan", "JS:mix-3"],
            [
                "TRACE_4::a.lua:12",
                "TRACE_17::a.lua:12",
                "TRACE_*::a.lua:12",
            ],
            ["evalexpr_0_1", "evalexpr_12_3", "evalexpr_*_*"],
            ["julia_sum2_118", "julia_sum2_2040", "julia_sum2_*"],
            ["thunk@0x7f00aa001000", "thunk@0x7f31bb002000", "thunk@0x*"],
            ["kernel_9f3ac01e.run", "kernel_00b1d2e7.run", "kernel_*.run"],
            [
                "job-123e4567-e89b-12d3-a456-426614174000",
                "job-f47ac10b-58cc-4372-a567-0e02b2c3d479",
                "job-*-*-*-*-*",
            ],
        ];
        for [old, new, lasting] in cases {
            assert_eq!([old, new].map(|it| lasting_name(it, false)), [lasting; 2]);
        }
    }

    #[test]
    fn numbers_that_the_source_decides_stay() {
        for name in [
            "App.lambda$main$1",
            "App$1.run",
            "App$ProxyFactory.make",
            "App$Proxy2Factory.make",
            "App$evaluate.run",
            "P+<>c::<Main>b__0_1()",
            "wasm-function[12]",
            "sha256",
            "fft_4096",
            "Cache.decade",
            "mask0xff",
        ] {
            assert_eq!(lasting_name(name, false), name);
        }
    }

    #[test]
    fn an_address_that_both_sides_have_stays_unless_it_is_a_class() {
        assert_eq!(lasting_name("guest-0x40001000", true), "guest-0x40001000");
        assert_eq!(
            lasting_name("App$$Lambda/0x0000000800c01000.run", true),
            "App$$Lambda/0x*.run"
        );
    }
}
