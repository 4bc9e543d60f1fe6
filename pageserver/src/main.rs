fn main() -> std::process::ExitCode {
    flint_service::main(flint_pageserver::run)
}
