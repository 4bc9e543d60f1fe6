//! Tells the program where to find RocksDB's shared library.

use std::env;

fn main() {
    println!("cargo::rerun-if-env-changed=ROCKSDB_LIB_DIR");
    // An install has it beside `bin`. Tests and dev builds run where cargo leaves them.
    println!("cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN/../lib");
    if let (Ok(folder), Ok("debug")) = (env::var("ROCKSDB_LIB_DIR"), env::var("PROFILE").as_deref())
    {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
}
