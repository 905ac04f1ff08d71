fn main() {
    // A position-independent program relocates over a megabyte of tables at each start, which is a third of a short
    // command's time, and memory that no two processes can share.
    if std::env::var("TARGET").is_ok_and(|target| target.ends_with("-linux-gnu")) {
        println!("cargo:rustc-link-arg-bins=-no-pie");
    }
    println!("cargo:rerun-if-changed=build.rs");
}
