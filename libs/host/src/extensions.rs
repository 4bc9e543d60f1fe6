//! The folders, besides Flint's own install, in which Postgres looks for extensions.

use std::path::PathBuf;

use anyhow::ensure;
use flint_pg::MAJOR_VERSION;

/// The flags that name those folders, for `#[command(flatten)]`. Flint's install is searched first,
/// so that no other build of a module takes the place of ours. Debian's folders are searched last.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct ExtensionPaths {
    /// Folders, joined by colons, whose subfolder "extension" has control files
    #[arg(long, value_name = "FOLDERS")]
    extension_control_path: Option<String>,
    /// Folders, joined by colons, that have extensions' libraries
    #[arg(long, value_name = "FOLDERS")]
    dynamic_library_path: Option<String>,
}

impl ExtensionPaths {
    /// Serves a program that lacks these flags.
    pub fn from_environment() -> ExtensionPaths {
        ExtensionPaths {
            extension_control_path: std::env::var("FLINT_EXTENSION_CONTROL_PATH").ok(),
            dynamic_library_path: std::env::var("FLINT_DYNAMIC_LIBRARY_PATH").ok(),
        }
    }

    /// The folders that the operator has named.
    pub fn named(&self) -> impl Iterator<Item = &str> {
        folders(&self.extension_control_path).chain(folders(&self.dynamic_library_path))
    }

    /// Fails if Postgres would refuse a folder, or would silently find nothing in it.
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        for name in self.named() {
            let folder = PathBuf::from(name);
            ensure!(folder.is_absolute(), "the extension folder {name:?} is not an absolute path");
            ensure!(folder.is_dir(), "the extension folder {name:?} does not exist");
        }
        for folder in folders(&self.extension_control_path).map(PathBuf::from) {
            ensure!(
                !folder.ends_with("extension") || folder.join("extension").is_dir(),
                "Postgres adds \"extension\" to {folder:?}, so name the folder above it"
            );
        }
        Ok(())
    }

    /// Where libraries are looked for after `$libdir`.
    pub(crate) fn libraries(&self) -> Vec<String> {
        let debian = format!("/usr/lib/postgresql/{MAJOR_VERSION}/lib");
        folders(&self.dynamic_library_path).map(String::from).chain([debian]).collect()
    }

    /// Postgres's two settings, with their values.
    pub fn settings(&self) -> [(String, String); 2] {
        let debian = format!("/usr/share/postgresql/{MAJOR_VERSION}");
        let controls = Vec::from_iter(folders(&self.extension_control_path).chain([&*debian]));
        [
            ("extension_control_path".into(), format!("$system:{}", controls.join(":"))),
            ("dynamic_library_path".into(), format!("$libdir:{}", self.libraries().join(":"))),
        ]
    }
}

/// A value from `postgresql.conf` may name Postgres's own folders, which are searched anyway.
fn folders(list: &Option<String>) -> impl Iterator<Item = &str> {
    let all = list.as_deref().unwrap_or_default().split(':').map(str::trim);
    all.filter(|name| !["", "$system", "$libdir"].contains(name))
}
