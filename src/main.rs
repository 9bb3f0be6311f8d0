//! The `sampler` command.

fn main() -> std::process::ExitCode {
    sampler::cli::run().into()
}
