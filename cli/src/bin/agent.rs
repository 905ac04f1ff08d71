fn main() -> std::process::ExitCode {
    agentd_cli::run_cli()
}
