# The routines at the start of each module's stubs. A stub steps over the red zone and calls one.
# Each keeps every register and flag, in a red zone of its own, so that its frame has one size
# throughout. All of this is data to us, needs no relocation, and is preceded by its length.

# From here on, a signal's context is brought one step closer to the stub in this way. A routine
# starts again if it hasn't had its effect yet. `origins.rs` has the meaning of a step.
.macro sampler_step actions, target, depth
.Lstep_\@:
    .pushsection .rodata.sampler_steps, "a"
    .long .Lstep_\@ - .Lhome, \target
    .short \depth, \actions
    .popsection
.endm
.macro sampler_before_effect more=0
    sampler_step ({flags_in_ax}+\more), (.Lread-3-.Lhome), 0
.endm
.macro sampler_after_effect more=0
    sampler_step ({flags_in_ax}+\more), (.Lrestoring-.Lhome), 0
.endm

.macro sampler_save
    sampler_step {returns}, {routine_call_size}, 136
    mov [rsp - 8], rax
    mov [rsp - 16], rcx
    mov [rsp - 24], rdx
    mov [rsp - 32], rsi
    mov [rsp - 40], rdi
    mov [rsp - 48], r11
    lahf
    sampler_step ({saved}+{returns}), {routine_call_size}, 136
    seto al
    sampler_before_effect
.endm
# Frees rax, which has the flags, and r10.
.macro sampler_save_more
    mov [rsp - 56], r10
    mov [rsp - 64], rax
    sampler_before_effect {saved_more}
.endm
.macro sampler_restore_more
    mov r10, [rsp - 56]
    mov rax, [rsp - 64]
.endm

.pushsection .rodata.sampler_steps, "a"
.globl sampler_steps
.hidden sampler_steps
sampler_steps:
    .long .Lsteps_end - .Lsteps
.Lsteps:
.popsection

.pushsection .rodata.sampler_routines, "a"
.globl sampler_routines
.hidden sampler_routines
sampler_routines:
    .long .Lroutines_end - .Lhome
.Lhome:
    sampler_step {returns}, {routine_call_size}, 136

    # Counting, for code without an unwind table. A fiber starts in such code, at the very top of
    # its stack, where nothing can be read.
    .org .Lhome + {count_checked_at}
    sampler_save
    lea edx, [rsp + 136]
    and edx, 4095
    jnz .Lread
    jmp .Lhash
    .org .Lhome + {count_at}, 0xcc
    sampler_save
.Lread:
    mov rdx, [rsp + 136]                # the function's return address
.Lhash:
    mov rdi, [rsp]                      # the key
    mov rsi, [rip + .Lhome]
    imul r11d, edi, 0x2545f491
    add r11d, edx
    imul r11d, r11d, 0x61c88647
    shr r11d, 32 - {index_bits}
    mov rcx, rsp                        # Threads have different stacks, so mostly different slots.
    shr rcx, 4
    xor rcx, rsp
    shr ecx, 21
    and ecx, 15
    add r11d, ecx
    mov ecx, [rsi + r11 * 4 + {index}]
.Lprobe:
    add rcx, [rsi + {table_pointer}]
    cmp [rcx + {key}], rdi
    jne .Lnext
    cmp [rcx + {return_address}], rdx
    jne .Lnext
    cmp [rcx + {stack}], rsp            # No two threads have one stack pointer, so no lock.
    jne .Lshared
.Lbump:
    inc qword ptr [rcx + {own_count}]
    sampler_after_effect
.Ldone:
    add al, 0x7f
    sahf
    sampler_step ({saved}+{returns}), 0, 136
.Lrestoring:
    mov rax, [rsp - 8]
    mov rcx, [rsp - 16]
    mov rdx, [rsp - 24]
    mov rsi, [rsp - 32]
    mov rdi, [rsp - 40]
    mov r11, [rsp - 48]
    ret 128
    sampler_before_effect
.Lshared:
    lock inc qword ptr [rcx + {count}]
    sampler_after_effect
    jmp .Ldone
    sampler_before_effect
.Lnext:
    mov ecx, [rcx + {next}]
    test ecx, ecx
    jnz .Lprobe

    # A new slot. Nothing waits, so signal handlers can count too. Losing a race for the index, or
    # starting again, only wastes a slot.
    cmp dword ptr [rsi + {pid}], 0
    jne .Lclaim
    mov ecx, -1
    test byte ptr [rsi + {forbidden}], {no_getpid}
    jnz .Lhas_pid
    mov [rsp - 72], r11
    sampler_save_more
    mov eax, 39                         # getpid
    syscall
    mov ecx, eax
    mov r11, [rsp - 72]
    sampler_restore_more
    sampler_before_effect
.Lhas_pid:
    mov [rsi + {pid}], ecx
.Lclaim:
    mov rdi, [rsi + {table_pointer}]
    mov ecx, {slot_size}
    lock xadd [rdi + {used}], rcx
    add rcx, {slot_size}
    cmp rcx, [rsi + {table_size}]
    jae .Lfull
    add rdi, rcx
    mov [rdi + {return_address}], rdx
    mov [rdi + {stack}], rsp
    mov edx, [rsi + {pid}]
    mov [rdi + {owner}], edx
    mov edx, [rsi + {layout}]
    mov [rdi + {slot_layout}], edx
    mov edx, [rsi + r11 * 4 + {index}]
    mov [rdi + {next}], edx
    mov rdx, [rsp]
    mov [rdi + {key}], rdx
    mov [rsi + r11 * 4 + {index}], ecx
    mov rcx, rdi
    jmp .Lbump
.Lfull:
    lock inc qword ptr [rdi + {missed}]
    sampler_after_effect
    jmp .Ldone

    # The loader has changed its list of modules.
    .org .Lhome + {loading_at}, 0xcc
    sampler_save
    mov ecx, {loading}
    jmp .Ltell

    # A system call is about to be made, which the recorder may have to hear of.
    .org .Lhome + {calling_at}, 0xcc
    sampler_save
    mov edx, [rsp - 8]
    mov ecx, {executing}
    cmp edx, 59                         # execve
    je .Ltell
    cmp edx, 322                        # execveat
    je .Ltell
    mov ecx, {confining}
    cmp edx, 317                        # seccomp, to set a mode
    jne .Lnot_seccomp
    cmp edi, 1
    jbe .Ltell
.Lnot_seccomp:
    cmp edx, 157                        # prctl
    jne .Ldone
    cmp edi, 22                         # PR_SET_SECCOMP
    je .Ltell
    cmp edi, 59                         # PR_SET_SYSCALL_USER_DISPATCH
    jne .Ldone

    # Has the agent call the recorder, for the reason in ecx, unless that could be fatal.
.Ltell:
    mov rsi, [rip + .Lhome]
    test byte ptr [rsi + {forbidden}], {no_talking}
    jnz .Lunheard
    mov [rsp - 72], rcx                 # This is cleared once the agent has run.
    sampler_save_more
    mov qword ptr [rsp - 80], -1        # rt_sigprocmask(SIG_BLOCK, all, &old)
    xor edi, edi
    lea rsi, [rsp - 80]
    lea rdx, [rsp - 88]
    mov r10d, 8
    mov eax, 14
    syscall
    test eax, eax
    jnz .Lunblocked
    # Another thread may be about to confine this one. The recorder holds it until nobody talks.
    mov rsi, [rip + .Lhome]
    lock inc dword ptr [rsi + {talkers}]
    test byte ptr [rsi + {forbidden}], {no_talking}
    jnz .Lunblock
    mov rax, [rip + .Lhome + {agent_pointer}]
    add rax, {talk_at}
    mov ecx, [rsp - 72]
    mov rdi, rsp
    lea rsp, [rsp - 128]
    call rax
    lea rsp, [rsp + 128]
    mov rsi, [rip + .Lhome]
    cmp dword ptr [rsp - 72], {confining}
    jne .Ltold
    lock or [rsi + {forbidden}], eax
.Ltold:
    mov dword ptr [rsp - 72], 0
.Lunblock:
    mov edi, 2                          # rt_sigprocmask(SIG_SETMASK, &old, NULL)
    lock dec dword ptr [rsi + {talkers}]
    lea rsi, [rsp - 88]
    xor edx, edx
    mov r10d, 8
    mov eax, 14
    syscall
    sampler_after_effect {saved_more}
.Lunblocked:
    mov rsi, [rip + .Lhome]
    mov ecx, [rsp - 72]
    sampler_restore_more
    test ecx, ecx
    jz .Ldone
    sampler_before_effect
.Lunheard:
    mov rdi, [rsi + {table_pointer}]
    lock bts [rdi + {unheard}], ecx
    cmp ecx, {confining}
    jne .Ldone
    lock or dword ptr [rsi + {forbidden}], {no_talking} + {no_getpid}
    jmp .Ldone

    # Before rt_sigaction: swaps the handler for its thunk in `signals.s`. The action has to be a
    # copy on the stack, and has to return through the trampoline that is patched.
    .org .Lhome + {wrapping_at}, 0xcc
    sampler_save
    cmp dword ptr [rsp - 8], 13
    jne .Ldone
    mov rcx, rsi
    sub rcx, rsp
    cmp rcx, 1024
    jae .Ldone
    movsxd rcx, dword ptr [rip + .Lhome + {restorer}]
    lea rdx, [rip + .Lhome]
    add rcx, rdx
    cmp rcx, [rsi + 16]
    jne .Ldone
    mov rdi, [rsi]
    cmp rdi, 1                          # SIG_DFL or SIG_IGN
    jbe .Ldone
    mov rdx, [rip + .Lhome + {agent_pointer}]
    add rdx, {thunks_at}
    mov rcx, rdi
    sub rcx, rdx
    cmp rcx, 8 * {most_handlers}
    jb .Ldone
    # A thunk stands for one handler for good, so threads and vforks have nothing to race for.
    sampler_save_more
    mov r11, [rip + .Lhome]
    xor ecx, ecx
.Lseek_thunk:
    xor eax, eax
    lock cmpxchg [r11 + rcx + {handlers}], rdi
    je .Lswap
    cmp rax, rdi
    je .Lswap
    add ecx, 8
    cmp ecx, 8 * {most_handlers}
    jb .Lseek_thunk
    jmp .Lwrapped
.Lswap:
    add rdx, rcx
    mov [rsi], rdx
.Lwrapped:
    sampler_restore_more
    jmp .Ldone

    # After rt_sigaction: the old action has the program's handler again.
    .org .Lhome + {unwrapping_at}, 0xcc
    sampler_save
    cmp qword ptr [rsp - 8], 0
    jne .Ldone
    test rdx, rdx
    jz .Ldone
    mov rcx, [rdx]
    sub rcx, [rip + .Lhome + {agent_pointer}]
    sub rcx, {thunks_at}
    cmp rcx, 8 * {most_handlers}
    jae .Ldone
    add rcx, [rip + .Lhome]
    mov rcx, [rcx + {handlers}]
    mov [rdx], rcx
    jmp .Ldone
.Lroutines_end:
.popsection

.pushsection .rodata.sampler_steps, "a"
.Lsteps_end:
    .org sampler_steps + {steps_size}
.popsection

.irp name, step, before_effect, after_effect, save, save_more, restore_more
.purgem sampler_\name
.endr
