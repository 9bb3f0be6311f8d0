//! Meets a user of perf halfway: for a command or a flag of perf's that sampler lacks, it says what
//! to type instead.

use std::ffi::{OsStr, OsString};

use clap::error::{ContextKind, ContextValue, ErrorKind};

/// perf's spellings, separated by spaces, and what does their job.
type Habit = (&'static str, &'static str);

#[rustfmt::skip]
const COMMANDS: &[Habit] = &[
    ("top", "`sampler record --all --duration 5s` ends with the top functions; so do --pid and --process"),
    ("trace ftrace", "`sampler record --wall` shows the system calls that wait, and `sampler stat -e 'syscalls:sys_enter_*'` counts them all"),
    ("sched lock timechart", "`sampler record --wall`, then `sampler report --view waits` or `sampler html`"),
    ("mem c2c", "data addresses aren't recorded; `sampler record -e cache-misses` shows the code that misses"),
    ("probe", "`sampler record --calls` counts calls without probes, and `-e SUBSYSTEM:NAME` samples a probe that perf has added"),
    ("evlist", "`sampler report` lists a recording's events"),
    ("buildid-list", "`sampler report --view module --format json` has each build id"),
    ("archive buildid-cache inject", "a recording holds its names, those of JIT code too, so it opens anywhere as it is"),
    ("data", "`sampler export` writes other formats, and `sampler import` reads perf's"),
    ("version", "`sampler --version`"),
];

#[rustfmt::skip]
const RECORD: &[Habit] = &[
    ("-s --stat -T --timestamp -P --sample-cpu --sample-identifier --running-time", "leave it out: each sample has its time, period, thread and CPU"),
    ("-z --compression-level -B -N --no-buildid --no-buildid-cache --buildid-all --buildid-mmap --aio --threads", "leave it out: a recording is always compressed, and holds its names"),
    ("-k --clockid", "leave it out: JIT dumps are matched without it"),
    ("-m --mmap-pages", "--ring-size SIZE"),
    ("-D", "--delay TIME, as in --delay 500ms; or --paused, and later `sampler control resume`"),
    ("-G", "--cgroup PATH"),
    ("-u --uid", "--all, or --process NAME"),
    ("-i --no-inherit", "descendants are always followed; --process NAME keeps only some, and --tid only some threads"),
    ("--all-user --user-callchains", "add :u to an event, as in -e cycles:u"),
    ("--all-kernel --kernel-callchains", "add :k to an event, as in -e cycles:k"),
    ("--switch-events", "--wall"),
    ("--control", "`sampler control pause`, `resume` and `stop` steer any recording"),
    ("-b -j --branch-any --branch-filter", "branch records aren't taken; --calls counts every call, and stacks need none"),
    ("-W --weight --data --phys-data -R --raw-samples --filter", "a sample has its stack, but no data address or fields; perf records those"),
    ("-v --verbose", "set SAMPLER_LOG=debug"),
];

#[rustfmt::skip]
const STAT: &[Habit] = &[
    ("-x --field-separator", "--format csv"),
    ("-j --json --json-output", "--format json"),
    ("-A --no-aggr --per-core --per-socket", "counts are summed; --all --cpu LIST counts some CPUs, and `sampler report --view cpu` has each"),
    ("--per-thread -i --no-inherit", "counts are summed; --tid counts some threads, and `sampler report --view thread` has each"),
    ("--timeout --interval-count", "--duration TIME"),
    ("-G", "--cgroup PATH"),
    ("-g --group", "put the events in braces, as in -e '{cycles,instructions}'"),
    ("--all-user --all-kernel", "add :u or :k to an event, as in -e cycles:u"),
    ("-M --metrics --topdown", "name the events with -e; IPC and miss rates are worked out when both of theirs are counted"),
    ("-B --big-num", "leave it out: thousands are always separated"),
];

#[rustfmt::skip]
const READING: &[Habit] = &[
    ("-g -G --call-graph --inverted --hierarchy", "`sampler report --view tree`, with --reverse for the callers of each hotspot"),
    ("--tui --gtk", "`sampler html --open`"),
    ("--header --header-only", "`sampler report` ends with what was recorded, where and when"),
    ("--show-nr-samples --show-total-period", "--format csv has each row's samples and weight"),
    ("-d --dsos", "--module NAME"),
    ("-c --comms", "--process NAME, or --thread NAME"),
    ("-S --symbol-filter --parent", "--focus FUNCTION"),
    ("--percent-limit", "--limit N, or in the tree --min-percent PERCENT"),
    ("-t --field-separator", "--format csv"),
    ("-F --fields", "the fields are fixed, and include the pid; `sampler report --format csv` has others"),
    ("--symfs -k --vmlinux --kallsyms", "--symbols DIR"),
    ("--no-inline", "--inline none"),
    ("-l --print-line --asm-raw", "source lines are shown anyway, and --asm adds the instructions"),
    ("-f --force", "leave it out: any file that you may read is read"),
];

/// What to say instead of `error`, if that is about something of perf's.
pub fn explain(error: &clap::Error, command: &OsStr) -> Option<String> {
    let (habits, context, what) = match (error.kind(), command.to_str()?) {
        (ErrorKind::InvalidSubcommand, _) => (COMMANDS, ContextKind::InvalidSubcommand, "command"),
        (ErrorKind::UnknownArgument, "record") => (RECORD, ContextKind::InvalidArg, "flag"),
        (ErrorKind::UnknownArgument, "stat") => (STAT, ContextKind::InvalidArg, "flag"),
        (ErrorKind::UnknownArgument, "report" | "annotate" | "script" | "diff") => {
            (READING, ContextKind::InvalidArg, "flag")
        }
        _ => return None,
    };
    let ContextValue::String(typed) = error.get(context)? else {
        return None;
    };
    let is_it = |(spellings, _): &&Habit| spellings.split(' ').any(|known| known == typed);
    let (_, instead) = habits.iter().find(is_it)?;
    Some(format!(
        "`{typed}` is a {what} of perf's that sampler doesn't have\nhint: {instead}"
    ))
}

/// Makes one list of the numbers that follow `-p` or `-t`, as `$(pidof NAME)` gives them. A
/// command's own arguments stay as they are.
pub fn join_ids(
    words: impl Iterator<Item = OsString>,
    cli: fn() -> clap::Command,
) -> Vec<OsString> {
    let ends_in_ids = |words: &[OsString]| {
        let mut last_two = words.iter().rev().take(2).filter_map(|word| word.to_str());
        let is_flag = |word: &str| {
            let flag = word
                .trim_end_matches(|letter: char| letter.is_ascii_digit() || ",=".contains(letter));
            ["-p", "--pid", "-t", "--tid"].contains(&flag)
        };
        let is_list = |word: &str| word.ends_with(|letter: char| letter.is_ascii_digit());
        last_two.clone().next().is_some_and(is_list) && last_two.any(is_flag)
    };
    let has_no_command = |words: &[OsString]| {
        let matches = cli().ignore_errors(true).try_get_matches_from(words);
        let flags = matches.as_ref().ok().and_then(clap::ArgMatches::subcommand);
        flags.is_some_and(|(_, flags)| flags.ids().all(|id| id != "command"))
    };
    let mut joined = Vec::<OsString>::new();
    for word in words {
        let is_id = word
            .to_str()
            .is_some_and(|word| word.parse::<u32>().is_ok());
        let goes_on = is_id && ends_in_ids(&joined) && has_no_command(&joined);
        match joined.last_mut().filter(|_| goes_on) {
            Some(list) => list.extend([OsStr::new(","), &word]),
            None => joined.push(word),
        }
    }
    joined
}
