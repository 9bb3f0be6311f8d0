//! A folder of its own for each test, in which shell scripts can call `sampler` and find the
//! fixtures under `$F`.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

pub const SPLIT: [(&str, f64); 3] = [("half", 50.0), ("third", 30.0), ("fifth", 20.0)];
pub const CHAIN: &str = ";main;outer;middle;wrapper;core;";

/// Shell functions for every script. `build` compiles a fixture optimised and without frame
/// pointers, `nobody` runs a command as an ordinary user, and `until_true` waits for a condition.
///
/// `exits STATUS COMMAND` wants that status, and `not` wants 1, so that neither a crash, a missing
/// command nor grep's missing file passes for "no". `absent` wants none of its paths to exist.
/// `wait` fails if any of the given jobs did.
const PRELUDE: &str = r#"
set -o pipefail; shopt -s inherit_errexit
exits() {
    local status=0; "${@:2}" || status=$?
    [ $status = $1 ] || { echo "status $status, not $1: ${*:2}" >&2; return 98; }
}
not() { exits 1 "$@"; }
absent() { local path; for path; do if [ -e "$path" ] || [ -L "$path" ]; then echo "$path exists" >&2; return 98; fi; done; }
wait() {
    [ $# != 0 ] || { builtin wait; echo 'a bare wait ignores failures: name the jobs' >&2; return 98; }
    local job status=0; for job; do builtin wait $job || status=$?; done; return $status
}
build() {
    source=$1; shift
    ${CC:-cc} -O2 -g -fomit-frame-pointer -fno-optimize-sibling-calls -fno-builtin -pthread -I"$F" -I"$F/../../include" "$F/$source" -o "${source%.*}" "$@"
}
nobody() { setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; }
until_true() {
    tries=0
    until eval "$1" >/dev/null 2>&1; do tries=$((tries + 1)); [ $tries -lt 1200 ] || { echo "never true: $1" >&2; exit 99; }; sleep 0.05; done
}
samples() { sampler report --format json "$@" 2>/dev/null | sed -n 's/^  "samples": \([0-9]*\),/\1/p' | grep .; }
"#;

/// The fixtures' right answers are in CPU time, so a recording samples that unless it names an
/// event, whatever counters this machine has. `DEFAULT_EVENTS=1 sampler record` keeps the default.
fn on_the_clock(script: &str) -> String {
    let mut parts = script.split("sampler record ");
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |before, after| {
        let flags = after
            .split(['\n', ';'])
            .next()
            .unwrap()
            .split("-- ")
            .next()
            .unwrap();
        let has_chosen =
            flags.split(' ').any(|flag| flag == "-e") || before.ends_with("DEFAULT_EVENTS=1 ");
        [
            &*before,
            "sampler record ",
            if has_chosen { "" } else { "-e cpu-clock " },
            after,
        ]
        .concat()
    })
}

/// Finds a check whose failure `bash -e` ignores: `! COMMAND` as a statement, even in a quoted
/// script, or `A && B` outside quotes and conditions.
fn ignored_check(script: &str) -> Option<&'static str> {
    let starts_statement = |before: &str| {
        let before = before.trim_end_matches(' ');
        let word = before.rsplit([' ', ';', '\n']).next().unwrap();
        before.ends_with([';', '\n', '&', '|', '(', '{', '\'', '"'])
            || ["", "do", "then", "else"].contains(&word)
    };
    if script
        .match_indices("! ")
        .any(|(at, _)| starts_statement(&script[..at]))
    {
        return Some("`! COMMAND`: write `not COMMAND`");
    }
    let (mut unquoted, mut quote, mut letters) = (String::new(), None, script.chars());
    while let Some(letter) = letters.next() {
        match (quote, letter) {
            (None | Some('"'), '\\') => _ = letters.next(),
            (None, '\'' | '"') => quote = Some(letter),
            (None, _) => unquoted.push(letter),
            _ => quote = quote.filter(|&quote| quote != letter),
        }
    }
    let is_ignored = |statement: &str| {
        let is_condition = |word| ["if", "elif", "while", "until", "[["].contains(&word);
        statement.split_once("&&").is_some_and(|(left, right)| {
            !left.split(' ').any(is_condition) && !right.contains("||")
        })
    };
    unquoted
        .split([';', '\n'])
        .any(is_ignored)
        .then_some("`A && B`: write `A; B`")
}

pub struct Scratch(tempfile::TempDir);

pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Folded stacks, each between semicolons, with its number of samples.
pub struct Stacks(pub Vec<(String, u64)>);

/// The names that have a number. Asking for any other name fails, unless the test says that it may
/// be missing.
pub struct Column(pub BTreeMap<String, f64>);

/// Indexing JSON gives null for what is missing, which then equals another null and differs from
/// all else.
pub trait Fields {
    /// A field that must be there, though it may be null.
    fn at(&self, field: &str) -> &Value;
    fn number(&self, field: &str) -> f64;
}

impl Fields for Value {
    #[track_caller]
    fn at(&self, field: &str) -> &Value {
        let Some(value) = self.get(field) else {
            panic!("no field {field} in {self}")
        };
        value
    }

    #[track_caller]
    fn number(&self, field: &str) -> f64 {
        let Some(number) = self.at(field).as_f64() else {
            panic!("{field} is no number in {self}")
        };
        number
    }
}

impl Scratch {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join(".bin")).unwrap();
        std::os::unix::fs::symlink(
            env!("CARGO_BIN_EXE_sampler"),
            folder.path().join(".bin/sampler"),
        )
        .unwrap();
        Self(folder)
    }

    pub fn after(script: &str) -> Self {
        let scratch = Self::new();
        scratch.ok(script);
        scratch
    }

    /// One that an ordinary user can work in, with a binary that they can reach.
    pub fn shared() -> Self {
        assert!(nix::unistd::geteuid().is_root(), "this test needs root");
        let scratch =
            Self::after("cp --remove-destination \"$(readlink .bin/sampler)\" .bin/sampler");
        std::fs::set_permissions(scratch.0.path(), PermissionsExt::from_mode(0o777)).unwrap();
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, script: &str) -> Command {
        self.command_for(script, 200)
    }

    pub fn command_for(&self, script: &str, seconds: u32) -> Command {
        if let Some(check) = ignored_check(script) {
            panic!("bash -e ignores the failure of {check}\n{script}");
        }
        let (mut command, script) = (
            Command::new("timeout"),
            format!("{PRELUDE}{}", on_the_clock(script)),
        );
        command
            .args([
                "--foreground",
                "-sKILL",
                &seconds.to_string(),
                "bash",
                "-ec",
                &script,
            ])
            .current_dir(self.0.path())
            .stdin(Stdio::null());
        command.env(
            "F",
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"),
        );
        command.env(
            "PATH",
            format!(
                "{}:{}",
                self.path(".bin").display(),
                std::env::var("PATH").unwrap()
            ),
        );
        for variable in [
            "DEBUGINFOD_URLS",
            "SUDO_UID",
            "SUDO_GID",
            "JAVA_TOOL_OPTIONS",
            "NO_COLOR",
            "CC",
        ] {
            command.env_remove(variable);
        }
        command
    }

    pub fn run(&self, script: &str) -> Ran {
        let output = self.command(script).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let status = output
            .status
            .code()
            .unwrap_or_else(|| 128 + output.status.signal().unwrap());
        Ran {
            status,
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    #[track_caller]
    pub fn ok(&self, script: &str) -> Ran {
        let ran = self.run(script);
        assert_eq!(ran.status, 0, "{script}\n{}", ran.stderr);
        ran
    }

    /// The script ends with `status`, and an error that mentions `cause` and has a hint.
    #[track_caller]
    pub fn fails(&self, script: &str, status: i32, cause: &str) {
        let ran = self.run(script);
        let is_explained = ran.stderr.contains(cause)
            && (ran.stderr.contains("hint: ") || ran.stderr.contains("--help"));
        assert!(
            ran.status == status && is_explained,
            "{script}\nstatus {}: {}",
            ran.status,
            ran.stderr
        );
    }

    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.ok(script).stdout).unwrap()
    }

    #[track_caller]
    pub fn report(&self, flags: &str) -> Value {
        self.json(&format!("sampler report --format json {flags}"))
    }

    /// A report's rows, of which there must be some.
    #[track_caller]
    pub fn rows(&self, flags: &str) -> Vec<Value> {
        let rows = self.report(flags).at("rows").as_array().unwrap().clone();
        assert!(!rows.is_empty(), "no rows with {flags}");
        rows
    }

    /// Sums the field `value` of a report's rows by their field `key`. Every row must have both. A
    /// null value means "not known", so its row is left out, but then some other row must have a
    /// number.
    #[track_caller]
    pub fn column(&self, flags: &str, key: &str, value: &str) -> Column {
        let mut sums = BTreeMap::new();
        for row in self.rows(flags) {
            let key = row.at(key);
            if !row.at(value).is_null() {
                *sums
                    .entry(key.as_str().map_or_else(|| key.to_string(), str::to_owned))
                    .or_default() += row.number(value);
            }
        }
        assert!(
            !sums.is_empty(),
            "{value} is null in every row with {flags}"
        );
        Column(sums)
    }

    /// Each function's share with its callees, which doesn't depend on whether the kernel is
    /// sampled too.
    #[track_caller]
    pub fn shares(&self, flags: &str) -> Column {
        self.column(
            &format!("--view hotspot {flags}"),
            "function",
            "total_percent",
        )
    }

    #[track_caller]
    pub fn stacks(&self, flags: &str) -> Stacks {
        let folded = self
            .ok(&format!("sampler export --format folded --samples {flags}"))
            .stdout;
        let lines = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
        Stacks(
            lines
                .map(|(stack, count)| (format!(";{stack};"), count.parse().unwrap()))
                .collect(),
        )
    }
}

impl Stacks {
    /// The percentage of samples whose stack satisfies `holds`.
    #[track_caller]
    pub fn share(&self, holds: impl Fn(&str) -> bool) -> f64 {
        let sum = |all: bool| {
            self.0
                .iter()
                .filter(|(stack, _)| all || holds(stack))
                .map(|(_, count)| count)
                .sum::<u64>()
        };
        assert!(sum(true) >= 80, "only {} samples", sum(true));
        100.0 * sum(false) as f64 / sum(true) as f64
    }

    /// Nearly every stack is uncut and contains these parts in order.
    #[track_caller]
    pub fn expect(&self, parts: &[&str]) {
        let has_parts = |stack: &str| {
            parts
                .iter()
                .try_fold(stack, |rest, part| {
                    Some(&rest[rest.find(part)? + part.len() - 1..])
                })
                .is_some()
        };
        let share = self.share(|stack| has_parts(stack) && !stack.contains(";[cut"));
        assert!(
            share >= 95.0,
            "{share:.1}% of stacks have {parts:?}:\n{:#?}",
            &self.0[..self.0.len().min(12)]
        );
    }
}

impl Column {
    #[track_caller]
    pub fn of(&self, key: &str) -> f64 {
        let Some(&value) = self.0.get(key) else {
            panic!("no {key} in {:?}", self.0)
        };
        value
    }

    /// For a name that a correct run may or may not have.
    pub fn or_zero(&self, key: &str) -> f64 {
        self.0.get(key).copied().unwrap_or(0.0)
    }

    /// `key` has no number above zero, while another name has. A misspelt name passes, so show
    /// elsewhere that it appears.
    #[track_caller]
    pub fn expect_no(&self, key: &str) {
        assert!(
            self.0.values().any(|&value| value > 0.0),
            "nothing at all in {:?}",
            self.0
        );
        assert!(
            self.or_zero(key) == 0.0,
            "wanted no {key}, got {:?}",
            self.0
        );
    }

    #[track_caller]
    pub fn is_near(&self, wanted: &[(&str, f64)], within: f64) -> bool {
        let mut is_near = true;
        for (key, value) in wanted {
            is_near &= (self.of(key) - value).abs() <= within;
        }
        is_near
    }

    #[track_caller]
    pub fn expect(&self, wanted: &[(&str, f64)], within: f64) {
        assert!(
            self.is_near(wanted, within),
            "wanted {wanted:?} within {within}, got {:?}",
            self.0
        );
    }
}

/// The number of the first line of a fixture that contains `text`.
pub fn line_of(fixture: &str, text: &str) -> String {
    let source = std::fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures")
            .join(fixture),
    );
    (source
        .unwrap()
        .lines()
        .position(|line| line.contains(text))
        .unwrap()
        + 1)
    .to_string()
}

#[test]
fn a_script_fails_with_any_of_its_checks() {
    let scratch = Scratch::after(
        "touch file; ln -s nowhere link; not false; exits 7 sh -c 'exit 7'; absent *.new other",
    );
    for check in [
        "not true",
        "not ./file",
        "not no-such-command",
        "not grep word no-such-file",
        "not sh -c 'kill -KILL $$'",
        "absent other fil*",
        "absent link",
        "false | cat",
        "value=$(false; echo)",
        "false & first=$!; true & wait $first $!",
        "false & wait",
        "samples -i file",
    ] {
        assert_ne!(scratch.run(&format!("{check}; true")).status, 0, "{check}");
    }
}

#[test]
fn checks_that_bash_ignores_are_refused() {
    for script in [
        "! a",
        "a; ! b",
        "a\n  ! b",
        "for a in b; do ! c; done",
        "sh -c '! a'",
        "a 'b' && c; d",
    ] {
        assert!(ignored_check(script).is_some(), "{script}");
    }
    for script in [
        "[ ! -e a ]",
        "a & wait $! ",
        "while ! a; do b; done",
        "if a && b; then c; fi",
        "a && b || c",
        "a 'b && c'",
    ] {
        assert_eq!(ignored_check(script), None, "{script}");
    }
}

#[test]
fn what_is_missing_is_no_number() {
    let scratch = Scratch::after("cp $F/format-1.data sampler.data");
    let calls = scratch.column("--view call-site", "callee", "calls");
    assert_eq!(calls.of("fast_path"), 10.0);
    let mistakes: [&dyn Fn(); 8] = [
        &|| _ = scratch.column("--view hotspot", "typo", "weight"),
        &|| _ = scratch.column("--view hotspot", "function", "typo"),
        &|| _ = scratch.column("--view hotspot", "function", "module"),
        &|| _ = scratch.column("--view calls --time ..1h", "function", "calls"),
        &|| _ = scratch.shares("--process typo"),
        &|| _ = calls.of("typo"),
        // Its only row has a null.
        &|| _ = calls.of("__libc_start_main"),
        &|| calls.expect_no("fast_path"),
    ];
    for (index, mistake) in mistakes.into_iter().enumerate() {
        assert!(
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(mistake)).is_err(),
            "mistake {index} passes"
        );
    }
}
