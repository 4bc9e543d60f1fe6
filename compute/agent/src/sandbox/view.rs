//! What a sandbox shows of the host, as bubblewrap's arguments. This module does no I/O.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use flint_host::PgInstall;

/// A folder in the data directory that only the agent can change.
pub use crate::node_map::FOLDER;

pub const POLICY: &str = "flint_sandbox/network";
pub const PASSWD: &str = "flint_sandbox/passwd";
pub const GUARD: &str = "bin/flint-guard";

/// The programs and libraries of the system. The rest of `/usr` often has an operator's own files.
pub const SYSTEM: [&str; 13] = [
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/share",
    "/usr/local/lib",
    "/etc/alternatives",
    "/etc/hosts",
    "/etc/ld.so.cache",
    "/etc/resolv.conf",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/etc/pki/ca-trust",
];
const DEVICES: [&str; 3] = ["/dev/null", "/dev/urandom", "/dev/zero"];
const TMP_BYTES: u32 = 64 << 20;

/// The arguments up to the program that the guard runs. The network is the host's, so that no
/// query passes through a proxy. There is no `/proc`, which a container would not let us mount.
pub fn arguments(postgres: &PgInstall, shared: &[PathBuf], data_dir: &Path) -> Vec<OsString> {
    let (pg_dir, mut all) = (postgres.dir(), Vec::new());
    let mut add = |words: &[&dyn AsRef<std::ffi::OsStr>]| {
        all.extend(words.iter().map(|word| word.as_ref().to_owned()));
    };
    add(&[&"--unshare-user", &"--unshare-pid", &"--unshare-ipc", &"--as-pid-1", &"--new-session"]);
    SYSTEM.iter().for_each(|path| add(&[&"--ro-bind-try", path, path]));
    for name in ["bin", "lib", "lib64"] {
        add(&[&"--symlink", &format!("usr/{name}"), &format!("/{name}")]);
    }
    add(&[&"--symlink", &data_dir.join(PASSWD), &"/etc/passwd"]);
    DEVICES.iter().for_each(|path| add(&[&"--dev-bind", path, path]));
    add(&[&"--tmpfs", &"/dev/shm", &"--size", &TMP_BYTES.to_string(), &"--tmpfs", &"/tmp"]);
    shared.iter().for_each(|path| add(&[&"--bind-try", path, path]));
    // These are the agent's. A tenant's own value of the two settings shows it nothing more.
    let is_shown = |path: &str| SYSTEM.iter().any(|it| Path::new(path).starts_with(it));
    let extensions = postgres.extensions().named().filter(|path| !is_shown(path));
    extensions.for_each(|path| add(&[&"--ro-bind-try", &path, &path]));
    add(&[&"--ro-bind", &pg_dir, &pg_dir, &"--bind", &data_dir, &data_dir]);
    // A mount point cannot be renamed or removed from inside.
    add(&[&"--ro-bind", &data_dir.join(FOLDER), &data_dir.join(FOLDER)]);
    add(&[&"--remount-ro", &"/", &"--chdir", &data_dir]);
    // Without /proc, the loader needs this to find libpq for Postgres's client programs.
    add(&[&"--setenv", &"LD_ORIGIN_PATH", &pg_dir.join("bin")]);
    // These libraries' own defaults are in /etc/ldap and /var/tmp.
    add(&[&"--setenv", &"LDAPTLS_CACERT", &"/etc/ssl/certs/ca-certificates.crt"]);
    add(&[&"--setenv", &"KRB5RCACHEDIR", &"/tmp"]);
    // The path is relative, because a tenant can rename the data directory's parents in its /tmp.
    add(&[&"--", &pg_dir.join(GUARD), &POLICY]);
    all
}
