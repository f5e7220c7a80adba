fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    println!(
        "cargo:rustc-link-arg=-Wl,-soname,libtensile_runtime.so.{}",
        env!("CARGO_PKG_VERSION_MAJOR")
    );
}
