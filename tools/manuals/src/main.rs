//! The `r-manuals` command.

fn main() -> anyhow::Result<()> {
    r_manuals::main()
}
