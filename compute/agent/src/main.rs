//! `flint-agent`: runs the Postgres servers of one host.

fn main() -> std::process::ExitCode {
    flint_service::main(flint_agent::serve)
}
