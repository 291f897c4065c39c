//! Embedded folders are not seen by the compiler's own change tracking.

fn main() {
    println!("cargo:rerun-if-changed=catalog");
    println!("cargo:rerun-if-changed=python/trainer");
    println!("cargo:rerun-if-changed=src/dashboard/static");
}
