# Hides the stubs from the program's signal handlers. It follows the agent, in the same page.
#
# The kernel enters a handler through a thunk. If the signal struck in a stub, the context is
# changed to the place in the module that the stub stands for, so any unwinder finds the program's
# own tables there. The thunk then jumps to the handler and leaves no frame. On the way back, libc's
# trampoline comes here to change the context back. No system call is added.
#
# Another signal may strike at any instruction of this. Its thunk then finishes our work for us, and
# moves us on to the handler's entry or back to the trampoline. So each change to a context can be
# repeated until the last store of a step, which sets rsp and rip at once.
.pushsection .rodata.sampler_routines, "a"

# Offsets in a `ucontext_t`.
.set .Lr10, 56
.set .Lr11, 64
.set .Lrdi, 104
.set .Lrsi, 112
.set .Lrdx, 136
.set .Lrax, 144
.set .Lrcx, 152
.set .Lrsp, 160
.set .Lrip, 168
.set .Lflags, 176
# The places of gs and fs, which the kernel clears and never reads. Here they are the low half of
# the address to go on at, or 1 if the signal struck elsewhere.
.set .Lmark, 186
# Its `siginfo_t` follows.
.set .Lsi_signo, 304
.set .Lsi_addr, 320

# Points rax at the last row whose key is at most r10d, in a table of the stubs at r9.
.macro sampler_search start, end
    mov eax, [r9 + \end]
    add rax, r9
    mov [rsp - 8], rax
    mov eax, [r9 + \start]
    add rax, r9
    mov ecx, {row_size} << 24
2:  add rax, rcx
    cmp rax, [rsp - 8]
    jae 3f
    cmp [rax], r10d
    jbe 4f
3:  sub rax, rcx
4:  shr ecx, 1
    cmp ecx, {row_size}
    jae 2b
.endm

# Gives in rax the place in the stubs at r9 that the rip of the context at r8 leads to. The module
# may have been unloaded, so its patch has to be there still.
.macro sampler_lead kind, otherwise
    movsxd rax, dword ptr [r9 + {base}]
    add rax, r9
    mov r10, [r8 + .Lrip]
    sub r10, rax
    mov eax, [r9 + {leads_span}]
    cmp r10, rax
    jae \otherwise
    lea r10d, [r10 + r10 + \kind]
    sampler_search {leads}, {leads_end}
    cmp [rax], r10d
    jne \otherwise
    movsx rcx, word ptr [rax + 8]
    add rcx, [r8 + .Lrip]
    cmp byte ptr [rcx], 0xe9
    jne \otherwise
    movsxd r10, dword ptr [rcx + 1]
    lea rcx, [rcx + r10 + 5]
    sub rcx, r9
    mov r10d, [r9 + {steps}]
    cmp rcx, r10
    jae \otherwise
    mov eax, [rax + 4]
    add rax, r9
.endm

# Gives in rcx the address in the module that the exact step at rax stands for.
.macro sampler_origin
    movsxd rcx, dword ptr [r9 + {base}]
    add rcx, r9
    mov eax, [rax + 4]
    add rcx, rax
.endm

.macro sampler_copy to, from
    movq xmm0, qword ptr [r10 - \from]
    movq qword ptr [r8 + \to], xmm0
.endm

# The list of stubs is linked through their headers, and starts in the process's own memory.
.macro sampler_before_first_stubs
    mov r9, [rip + .Lown_memory]
    add r9, {first_stubs} - {next_stubs}
.endm

    .long .Lsignals_end - .Lown_memory
.Lown_memory: .quad 0
.Lthunks:
.set .Lthunk, 0
.rept {most_handlers}
    .byte 0x41, 0xb3, .Lthunk, 0xe9     # mov r11b, N; jmp
    .long .Lenter - . - 4
    .set .Lthunk, .Lthunk + 1
.endr

    # This keeps the handler's arguments, and what a function has to. A program that has learnt of
    # a thunk from the kernel may call it like any function.
.Lenter:
    lea rax, [rsp + 8]
    cmp rax, rdx
    jne .Lhandle
    mov rax, [rsp]
    cmp byte ptr [rax], 0xe9
    jne .Lhandle

    # Finds the outermost context that is unfinished. The one that interrupted it is at rsp - 16.
.Lfrom_own_context:
    mov r8, rdx
    mov qword ptr [rsp - 16], 0
.Ldescend:
    lea rcx, [rip + .Lthunks]
    mov rax, [r8 + .Lrip]
    sub rax, rcx
    cmp rax, offset .Lentering_size
    jb .Lwas_entering
    cmp rax, offset .Lsignals_size
    jb .Lwas_leaving
    cmp [r8 + .Lr10], rcx               # At the trampoline's own system call?
    jne .Ltranslate
    mov rax, [r8 + .Lr11]
    add rax, 7
    cmp rax, [r8 + .Lrip]
    jne .Ltranslate
.Lwas_leaving:
    mov [rsp - 16], r8
    mov r8, [r8 + .Lrsp]
    jmp .Ldescend
.Lwas_entering:
    mov [rsp - 16], r8
    mov rax, [r8 + .Lrsp]
    lea rcx, [rax + 8]
    cmp rcx, [r8 + .Lrdx]
    jne .Lmove_on
    mov rax, [rax]
    cmp byte ptr [rax], 0xe9
    jne .Lmove_on
    mov r8, rcx
    jmp .Ldescend

.Ltranslate:
    sampler_before_first_stubs
.Lnext_stubs:
    mov r9, [r9 + {next_stubs}]
    test r9, r9
    jz .Ltranslated
    mov r10, [r8 + .Lrip]
    sub r10, r9
    mov eax, [r9 + {steps}]
    cmp r10, rax
    jb .Lin_stubs
    cmp dword ptr [r8 + .Lmark], 0
    jne .Lnext_stubs
    sampler_lead {island}, .Lnext_stubs
    mov [r8 + .Lrip], rax
    jmp .Ltranslate

.Lin_stubs:
    sampler_search {steps}, {leads}
    test byte ptr [rax + 10], {exact}
    jnz .Lexact
    # A program that single-steps itself would never get through what starts again at each step.
    # Alone it doesn't have these steps, so its handler isn't run for them.
    cmp edi, 5
    jne .Ltake_step
    cmp r8, rdx
    jne .Ltake_step
    test byte ptr [r8 + .Lflags + 1], 1
    jz .Ltake_step
    ret
.Ltake_step:
    mov r10, [r8 + .Lrsp]
    test byte ptr [rax + 10], {saved_more}
    jz 2f
    sampler_copy .Lr10, 56
    sampler_copy .Lrax, 64
2:  test byte ptr [rax + 10], {flags_in_ax}
    jz 4f
    movzx ecx, word ptr [r8 + .Lrax]
    and byte ptr [r8 + .Lflags + 1], 0xf7
    cmp cl, 1                           # The overflow flag, before or after 0x7f was added.
    je 3f
    cmp cl, 0x80
    jne 2f
3:  or byte ptr [r8 + .Lflags + 1], 8
2:  shr ecx, 8
    mov [r8 + .Lflags], cl
4:  test byte ptr [rax + 10], {rax_on_top}
    jz 2f
    sampler_copy .Lrax, 0
2:  test byte ptr [rax + 10], {saved}
    jz 2f
    sampler_copy .Lrax, 8
    sampler_copy .Lrcx, 16
    sampler_copy .Lrdx, 24
    sampler_copy .Lrsi, 32
    sampler_copy .Lrdi, 40
    sampler_copy .Lr11, 48
2:  mov ecx, [rax + 4]
    test byte ptr [rax + 10], {returns}
    jz 2f
    neg rcx
    mov r9, [r10]
2:  add rcx, r9
    movzx eax, word ptr [rax + 8]
    add r10, rax
    movq xmm0, r10
    movq xmm1, rcx
    punpcklqdq xmm0, xmm1
    movups [r8 + .Lrsp], xmm0
    jmp .Ltranslate

.Lexact:
    sampler_origin
    mov r10, [r8 + .Lrip]
    mov [r8 + .Lmark], r10d
    cmp [r8 + .Lsi_addr], r10           # as for SIGFPE
    jne 2f
    mov [r8 + .Lsi_addr], rcx
2:  mov [r8 + .Lrip], rcx
.Ltranslated:
    cmp dword ptr [r8 + .Lmark], 0
    jne .Lmove_on
    mov dword ptr [r8 + .Lmark], 1

    # Nothing is left to do for the context that was in this code.
.Lmove_on:
    mov r8, [rsp - 16]
    test r8, r8
    jz .Lhandle
    lea rcx, [rip + .Lthunks]
    mov rax, [r8 + .Lrip]
    sub rax, rcx
    mov rcx, [r8 + .Lr11]
    cmp rax, offset .Lentering_size
    jae 3f
    shr eax, 3
    cmp eax, {most_handlers}
    jb 2f
    movzx eax, cl
2:  mov rcx, [rip + .Lown_memory]
    mov rcx, [rcx + rax * 8 + {handlers}]
3:  mov [r8 + .Lrip], rcx
    jmp .Lfrom_own_context

.Lhandle:
    movzx ecx, r11b
    mov rax, [rip + .Lown_memory]
    mov rcx, [rax + rcx * 8 + {handlers}]
    xor eax, eax
    jmp rcx

    # A handler has returned to the trampoline at r11, with its context on top of the stack.
    .org .Lown_memory + {leave_at} - {signals_at}, 0xcc
.Lleave:
    mov r8, rsp
    cmp dword ptr [r8 + .Lmark], 0
    je .Lsigreturn
    sampler_before_first_stubs
.Lother_stubs:
    mov r9, [r9 + {next_stubs}]
    test r9, r9
    jz .Lsigreturn
    mov r10d, [r8 + .Lmark]
    cmp r10d, 1
    je .Lelsewhere
    sub r10d, r9d
    cmp r10d, [r9 + {steps}]
    jae .Lelsewhere
    sampler_search {steps}, {leads}
    test byte ptr [rax + 10], {exact}
    jz .Lelsewhere
    sampler_origin
    lea rax, [r9 + r10]
    cmp rcx, [r8 + .Lrip]
    je .Lgo_on
    # The handler may have made up a call from where the signal struck. After a fault that is done
    # to throw from there. After any other signal the callee returns, so it needs the stub.
    mov r10d, [r8 + .Lsi_signo]
    .irp fault, 4, 7, 8, 11             # SIGILL, SIGBUS, SIGFPE, SIGSEGV
    cmp r10d, \fault
    je .Lelsewhere
    .endr
    mov r10, [r8 + .Lrsp]
    test r10d, 4095                     # the top of a new stack
    jz .Lelsewhere
    cmp rcx, [r10]
    jne .Lelsewhere
    mov [r10], rax
    # The handler may have skipped an instruction, or switched to a context that it kept.
.Lelsewhere:
    sampler_lead {displaced}, .Lother_stubs
.Lgo_on:
    mov [r8 + .Lrip], rax
.Lsigreturn:
    lea r10, [rip + .Lthunks]
    lea rcx, [r11 + 7]
    mov eax, 15
    jmp rcx
.Lsignals_end:
    .org .Lown_memory + 4096 - {signals_at}, 0xcc
.set .Lentering_size, .Lleave - .Lthunks
.set .Lsignals_size, .Lsignals_end - .Lthunks

    .org sampler_routines + {size}
.popsection

.irp name, search, lead, origin, copy, before_first_stubs
.purgem sampler_\name
.endr
