//! `cargo xtask dist`: what a release consists of, in `target/dist`.

mod check;
mod images;

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use clap::Args;
use sha2::{Digest, Sha256};

use crate::{
    shipped::{self, BINARIES},
    workspace::{self, Workspace},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Args)]
pub(crate) struct Options {
    /// The repository that the images are named for, and that the manifests use
    #[arg(long, default_value = "localhost/lazuli")]
    repository: String,
    /// What builds the images [default: the first that works]
    #[arg(long, value_parser = images::BUILDERS)]
    builder: Option<String>,
    /// Make no images
    #[arg(long, conflicts_with = "builder")]
    no_images: bool,
    /// Then use the binaries, `cargo install` and the libraries from outside the workspace, which takes long
    #[arg(long)]
    check: bool,
}

pub(crate) fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    // A missing tool should not cost a whole build first.
    let builder =
        (!options.no_images).then(|| images::Builder::find(options.builder.as_deref())).transpose()?;
    let built = shipped::build(workspace, &BINARIES)?;
    let dist = workspace.target_directory.join("dist");
    if dist.exists() {
        fs::remove_dir_all(&dist)?;
    }
    fs::create_dir_all(&dist)?;

    for name in BINARIES {
        fs::copy(built.join(name), dist.join(name))?;
        check_binary(name, &fs::read(dist.join(name))?)?;
    }
    let everything = format!("--components={}", BINARIES[..4].join(","));
    for (file, components) in [("lazuli.yaml", None), ("lazuli-all.yaml", Some(everything))] {
        let mut export = Command::new(dist.join("lazuli"));
        export.args(["install", "--export", "--cluster-name=kubernetes", "--image", &options.repository]);
        workspace::run(export.args(components).stdout(fs::File::create(dist.join(file))?))?;
    }
    if let Some(builder) = builder {
        builder.build(&dist, &options.repository)?;
    }
    write_checksums(&dist)?;
    if options.check { check::run(workspace, &dist) } else { Ok(()) }
}

fn check_binary(name: &str, elf: &[u8]) -> Result<()> {
    const INTERPRETER: usize = 3;
    const SYMBOL_TABLE: usize = 2;
    let number = |at: usize, width: usize| {
        let bytes = elf.get(at..at + width).with_context(|| format!("{name} is no 64-bit ELF file"))?;
        anyhow::Ok(bytes.iter().rev().fold(0, |number, byte| number << 8 | usize::from(*byte)))
    };
    // A table's place, its entries' size with their count after it, and the place of the type in an entry.
    let types = |table, size: usize, field: usize| -> Result<Vec<usize>> {
        let (table, count, size) = (number(table, 8)?, number(size + 2, 2)?, number(size, 2)?);
        (0..count).map(|index| number(table + index * size + field, 4)).collect()
    };
    ensure!(!types(0x20, 0x36, 0)?.contains(&INTERPRETER), "{name} is linked dynamically");
    ensure!(!types(0x28, 0x3a, 4)?.contains(&SYMBOL_TABLE), "{name} is not stripped");
    Ok(())
}

fn write_checksums(dist: &Path) -> Result<()> {
    let mut files = fs::read_dir(dist)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    files.sort();
    let mut sums = String::new();
    println!("\n{}:", dist.display());
    for file in files {
        let bytes = fs::read(dist.join(&file))?;
        sums += &format!("{}  {}\n", hex::encode(Sha256::digest(&bytes)), file.display());
        println!("{:>7.2} MB  {}", bytes.len() as f64 / 1e6, file.display());
    }
    Ok(fs::write(dist.join("SHA256SUMS"), sums)?)
}

#[test]
#[cfg(all(target_os = "linux", not(target_feature = "crt-static")))]
fn a_binary_that_needs_a_loader_is_refused() {
    let this_test = fs::read(std::env::current_exe().unwrap()).unwrap();
    assert_eq!(check_binary("test", &this_test).unwrap_err().to_string(), "test is linked dynamically");
}
