//! Whose code a function is: the user's, or that of the system, a runtime or a dependency.

use crate::profile::{Function, FunctionId, Module, ModuleKind, Profile};
use crate::text::Text;

/// Whether a source file belongs to a language's standard library or to the system's headers.
pub fn is_system_source(path: &Text) -> bool {
    let path = path.decoded();
    let starts = [
        "/usr/include/",
        "/usr/lib/",
        "/usr/lib64/",
        "/usr/src/debug/glibc-",
        "/usr/src/debug/gcc-",
        "/rustc/",
        "/rust/deps/",
        "library/core/",
        "library/std/",
        "library/alloc/",
    ];
    let parts = [
        "/include/c++/",
        "/lib/gcc/",
        "/lib/clang/",
        "/lib/rustlib/src/",
        "/sysroot/usr/include/",
        "-linux-gnu/include/",
    ];
    starts.iter().any(|start| path.starts_with(start))
        || parts.iter().any(|part| path.contains(part))
}

/// Whether a module is a library that came with the system or with a compiler. Its sources are
/// wherever its builder had them, so their paths don't tell.
pub(super) fn is_system_library(module: &Module) -> bool {
    const FOLDERS: &str = "/lib/ /lib32/ /lib64/ /usr/lib/ /usr/lib32/ /usr/lib64/";
    const RUNTIMES: &str = "ld-linux ld-musl libc libc++ libc++abi libgcc_s libgfortran libgomp \
                            libm libmvec libomp libpthread libstdc++";
    let (path, name) = (module.path.decoded(), module.name());
    let name = name.decoded();
    let is_named = |runtime: &str| {
        let rest = name.strip_prefix(runtime).unwrap_or_default();
        rest.starts_with(".so") || (runtime.starts_with("ld-") && rest.starts_with('-'))
    };
    let is_installed = FOLDERS.split(' ').any(|folder| path.starts_with(folder));
    module.kind == ModuleKind::Vdso
        || (module.is_library() && (is_installed || RUNTIMES.split(' ').any(is_named)))
}

/// Whether a file came with the distribution, so that the user didn't build it.
pub fn is_installed(module: &Module) -> bool {
    const FOLDERS: &str = "/bin/ /sbin/ /lib/ /lib32/ /lib64/ /usr/ /nix/store/ /snap/";
    let path = module.path.decoded();
    let is_in = |folders: &str| folders.split(' ').any(|folder| path.starts_with(folder));
    is_system_library(module) || (is_in(FOLDERS) && !is_in("/usr/local/ /usr/src/"))
}

/// Whether a path, or a name with one in it, is where a package manager keeps dependencies or a
/// toolchain its library.
fn is_fetched(path: &str) -> bool {
    const PARTS: &str = "/.cargo/registry/ /cargo/registry/ /.cargo/git/ /.rustup/ /pkg/mod/ /go/src/ \
                         /usr/share/go- /site-packages/ /dist-packages/ /lib/python /node_modules/ \
                         /_deps/ /vcpkg_installed/ /.conan2/ /usr/local/include/";
    PARTS.split_whitespace().any(|part| path.contains(part))
}

/// Whether a module is an interpreter or a virtual machine, wherever it was installed.
fn is_interpreter(module: &Module) -> bool {
    const NAMES: &str = "python libpython node libnode java libjvm libjli libjava ruby libruby perl \
                         libperl luajit libluajit- dotnet libcoreclr libclrjit";
    let name = module.name().to_string();
    let is_version = |rest: &str| {
        !rest.starts_with(|letter: char| letter.is_alphabetic() || "-_".contains(letter))
    };
    NAMES
        .split_whitespace()
        .any(|known| name.strip_prefix(known).is_some_and(is_version))
}

/// For code without source files, whose names are all that there is to go by.
fn has_library_name(function: &Function) -> bool {
    const PREFIXES: &str = "hashbrown:: crossbeam_ parking_lot mio:: futures_ \
                            boost:: absl:: tbb:: _start java. javax. jdk. sun. Ljava/ System. \
                            Microsoft. Builtin: BytecodeHandler: Interpreter StubRoutines";
    let name = function.name.decoded();
    let bare = name.trim_start_matches(['<', '&']);
    PREFIXES
        .split_whitespace()
        .any(|prefix| bare.starts_with(prefix))
        || ["@plt", " node:", "<frozen "]
            .iter()
            .any(|part| name.contains(part))
        || is_fetched(&name)
}

/// By function: whether `--mine` keeps it. A program of the distribution is the user's own only if
/// nothing else was run.
pub(super) fn own_functions(profile: &Profile) -> Vec<bool> {
    let is_foreign: Vec<_> = (profile.files.iter())
        .map(|file| is_system_source(&file.path) || is_fetched(&file.path.decoded()))
        .collect();
    let with = |is_own_module: &dyn Fn(&Module) -> bool| {
        let may_be_own: Vec<_> = profile.modules.iter().map(is_own_module).collect();
        let is_own = |(index, function): (usize, &Function)| {
            let module = function.module.index();
            let has_lines = profile.name_sources[module]
                .as_ref()
                .is_some_and(|it| it.has_lines);
            may_be_own[module]
                && match function.file {
                    Some(file) => !is_foreign[file.index()],
                    None if has_library_name(function) => false,
                    // It was linked in from an archive that was built elsewhere.
                    None if has_lines && profile.modules[module].kind == ModuleKind::File => false,
                    None => !is_runtime(profile, FunctionId::new(index)),
                }
        };
        Vec::from_iter(profile.functions.iter().enumerate().map(is_own))
    };
    let is_file =
        |module: &Module| matches!(module.kind, ModuleKind::File | ModuleKind::UnreadFile);
    let built = with(&|module| {
        let is_others =
            is_installed(module) || is_interpreter(module) || is_fetched(&module.path.decoded());
        module.kind == ModuleKind::Jit || (is_file(module) && !is_others)
    });
    if built.contains(&true) {
        return built;
    }
    with(&|module| is_file(module) && !is_system_library(module))
}

/// Whether a function only carries out a wait for its caller: it belongs to a language's runtime,
/// or to a library of threads.
pub fn is_runtime(profile: &Profile, id: FunctionId) -> bool {
    let Some(function) = profile.functions.get(id.index()) else {
        return true;
    };
    let module = &profile.modules[function.module.index()];
    let libraries = [
        "libc.",
        "libc-",
        "libpthread",
        "ld-",
        "libstdc++",
        "libc++",
        "libgcc",
        "librt",
        "libgomp",
        "libomp",
        "libiomp",
    ];
    let prefixes = [
        "std::",
        "core::",
        "alloc::",
        "<std::",
        "<core::",
        "rayon::",
        "rayon_core::",
        "<rayon",
        "tokio::",
        "<tokio::",
        "mio::",
        "parking_lot",
        "crossbeam_",
        "runtime.",
        "syscall.",
        "internal/",
        "__",
        "_IO_",
        "pthread_",
    ];
    // Linked statically, these have nothing but their names to tell them by.
    let calls = "accept accept4 clock_nanosleep close cnd_timedwait cnd_wait connect epoll_pwait \
                 epoll_wait fcntl fdatasync fflush fgets flock fopen fread fsync fwrite getc \
                 getchar getline ioctl mtx_lock nanosleep open open64 openat pause pclose poll \
                 ppoll pread pread64 pselect pwrite pwrite64 read readv recv recvfrom recvmsg \
                 select sem_timedwait sem_wait send sendmsg sendto sigsuspend sigtimedwait \
                 sigwait sleep syscall system thrd_join thrd_sleep usleep vfork wait wait4 waitid \
                 waitpid write writev";
    let (name, file_name) = (function.name.decoded(), module.name());
    matches!(
        module.kind,
        ModuleKind::Kernel | ModuleKind::Vdso | ModuleKind::NoStack
    ) || libraries
        .iter()
        .any(|library| file_name.bytes().starts_with(library.as_bytes()))
        || prefixes.iter().any(|prefix| name.starts_with(prefix))
        || function.file.map_or_else(
            || calls.split(' ').any(|call| call == name),
            |file| is_system_source(&profile.files[file.index()].path),
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_library_is_known_by_its_folder_or_as_a_runtime() {
        let cases = [
            ("/usr/lib/x86_64-linux-gnu/libz.so.1.2.13", true),
            ("/lib64/libcrypto.so.3", true),
            ("/nix/store/abc-glibc-2.39/lib/libm.so.6", true),
            ("/opt/gcc/lib64/libstdc++.so.6.0.33", true),
            ("/opt/root/ld-linux-x86-64.so.2", true),
            ("/home/me/build/libmine.so", false),
            ("/usr/local/lib/libcart.so.1", false),
            ("/usr/lib/postgresql/15/bin/postgres", false),
        ];
        for (path, is_system) in cases {
            let module = Module {
                kind: ModuleKind::File,
                path: path.into(),
                ..Module::default()
            };
            assert_eq!(is_system_library(&module), is_system, "{path}");
        }
    }
}
