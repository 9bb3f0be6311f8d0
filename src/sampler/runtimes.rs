//! What the JVM has to be told before it names its compiled code and keeps its frame pointers.

use std::ffi::{OsStr, OsString};
use std::path::Path;

/// A JVM that lacks one of these (the map needs 16 or later) ignores it. The map is written at
/// exit, so compiled methods are kept until then: otherwise their memory would be reused, and old
/// samples would get a new method's name.
pub const JAVA_OPTIONS: &str = "-XX:+IgnoreUnrecognizedVMOptions -XX:+UnlockDiagnosticVMOptions \
                                -XX:+PreserveFramePointer -XX:+DumpPerfMapAtExit \
                                -XX:-MethodFlushing";

const VARIABLE: &str = "JAVA_TOOL_OPTIONS";

pub fn is_java_launcher(program: &OsStr) -> bool {
    let launchers = [
        "java", "javac", "jshell", "mvn", "mvnw", "gradle", "gradlew", "ant", "sbt", "scala",
        "kotlin", "groovy", "clojure",
    ];
    Path::new(program)
        .file_name()
        .is_some_and(|name| launchers.iter().any(|launcher| name == *launcher))
}

/// The user's own options come last, and so win.
pub fn java_environment() -> (OsString, OsString) {
    let mut value = OsString::from(JAVA_OPTIONS);
    if let Some(own) = std::env::var_os(VARIABLE) {
        value.push(" ");
        value.push(own);
    }
    (VARIABLE.into(), value)
}
