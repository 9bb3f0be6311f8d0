//! One function has one name, that of its source, and code that several share says so.

use crate::scratch::Scratch;

#[test]
#[ignore = "needs glibc's debug file"]
fn what_is_inlined_in_a_system_library_is_not_the_users_own() {
    let scratch = Scratch::after("build sines.c -lm; sampler record -- ./sines");
    let helper = "libc_feholdsetround_sse_ctx";
    assert!(scratch.shares("--inline all").of("do_sin") > 0.0);
    let own = scratch.shares("");
    own.expect_no("do_sin");
    own.expect_no(helper);
    assert!(own.of("wave") > 80.0);
    let top = &scratch.rows("--view hotspot")[0];
    assert!(top["function"].as_str().unwrap().contains("sin"), "{top}");
}

#[test]
fn a_library_keeps_its_inlined_functions_unless_it_is_the_systems() {
    for (library, is_own) in [("libmine.so", true), ("libgomp.so.9", false)] {
        let scratch = Scratch::after(&format!(
            "build sines.c -shared -fPIC -Dmain=waves -lm; mv sines {library}
             echo 'int waves(void); int main(void) {{ waves(); }}' > main.c
             cc main.c ./{library} -o main; sampler record -- ./main"
        ));
        assert!(scratch.shares("--inline all").of("wave") > 80.0);
        assert_eq!(
            scratch.shares("").or_zero("wave") > 0.0,
            is_own,
            "{library}"
        );
    }
}

/// `objects` makes `labels.o`.
#[cfg(target_arch = "x86_64")]
#[track_caller]
fn expect_routines(objects: &str, flags: &str) {
    let scratch = Scratch::after(&format!(
        "{objects}; build labelled.c labels.o {flags}; sampler record -- ./labelled"
    ));
    let shares = scratch.column("--view hotspot --module labelled", "function", "percent");
    let routines = "_at_entry falls jumps dotted dispatches concealed helper";
    for routine in routines.split(' ') {
        assert!(shares.or_zero(routine) > 5.0, "{objects}: {:?}", shares.0);
    }
    let known = format!("{routines} calls main clock_ms clock_gettime@plt");
    let is_known = |name: &str| known.split(' ').any(|it| it == name);
    let rest = shares.0.iter().filter(|(name, _)| !is_known(name));
    let rest: f64 = rest.map(|(_, share)| share).sum();
    assert!(rest < 2.0, "{objects}: {:?}", shares.0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn an_export_without_a_size_is_not_blamed_for_the_stripped_code_after_it() {
    let scratch = Scratch::after(
        r"printf '.globl before, entry
.type before, @function
.type entry, @function
                  before: ret
1: dec %%rdi
jnz 1b
ret
                  entry: jmp 2f
ret
2: mov %%rdi, %%rax
3: dec %%rax
jnz 3b
jmp 1b
' > a.s
          cc -shared -nostdlib -s -Wl,-z,noexecstack a.s -o liba.so
          echo 'void entry(long); int main(void) { entry(300000000); return 0; }' > app.c
          cc app.c ./liba.so -o app; sampler record -- ./app",
    );
    let shares = scratch.shares("");
    shares.expect_no("before");
    assert!((20.0..80.0).contains(&shares.of("entry")), "{:?}", shares.0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn labels_belong_to_their_routine_whatever_its_author_states() {
    for stated in [
        "",
        "-g",
        "-DTYPED -g",
        "-DUNWIND",
        "-DTYPED -DSIZED -DUNWIND -g",
    ] {
        expect_routines(&format!("cc {stated} -c $F/labels.S"), "");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs nasm, yasm, clang and lld"]
fn labels_of_other_assemblers() {
    for assembler in ["nasm", "nasm -g -F dwarf", "yasm -g dwarf2"] {
        expect_routines(
            &format!("{assembler} -f elf64 $F/labels.asm -o labels.o"),
            "",
        );
    }
    expect_routines("clang -g -c $F/labels.S", "-fuse-ld=lld");
}

#[test]
#[ignore = "needs ocamlopt"]
fn ocaml() {
    for flags in ["-g", ""] {
        let scratch = Scratch::after(&format!(
            "cp $F/shop.ml .; ocamlopt {flags} shop.ml -o shop; sampler record -- ./shop"
        ));
        let stacks = scratch.stacks("");
        stacks.expect(&[";Shop.entry;", ";Shop.fun", ";Shop.+++;Shop.grind;"]);
        let rows = scratch.rows("--view hotspot");
        let anonymous = rows.iter().filter(|row| row["function"] == "Shop.fun");
        assert_eq!(anonymous.count(), 2, "{flags}");
    }
}

#[test]
#[ignore = "needs gdc"]
fn d() {
    for flags in ["-g", ""] {
        let scratch = Scratch::after(&format!(
            "gdc -O1 {flags} $F/shop.d -o shop; sampler record -- ./shop"
        ));
        let path = ";D main;shop.total;shop.total.inner;shop.Cart.grind;";
        scratch.stacks("").expect(&[path]);
    }
}

#[test]
#[ignore = "needs gnat"]
fn ada_is_named_from_dwarf() {
    for flags in ["-O0", "-O1 -fno-inline"] {
        let scratch = Scratch::after(&format!(
            "gnatmake -q -g {flags} $F/shop.adb; sampler record -- ./shop"
        ));
        let path = ";main;shop;shop.cart.\"+\";shop.cart.grind;";
        scratch.stacks("").expect(&[path]);
    }
}
