fn main() -> std::process::ExitCode {
    flint_safekeeper::main()
}
