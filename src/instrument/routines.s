# The code that runs inside a counted program. It is data to us, and needs no relocation.
# Each routine is preceded by its length.
.pushsection .rodata.sampler_routines, "a"
.globl sampler_routines
.hidden sampler_routines
sampler_routines:

# Counting: the start of each module's stubs. A stub steps over the red zone and calls it.
# It keeps every register and flag, in a red zone of its own, so that its frame has one size throughout.
    .long .Lcounting_end - .Lhome
.Lhome:  .quad 0
.Lagent: .quad 0
.macro sampler_save
    mov [rsp - 8], rax
    mov [rsp - 16], rcx
    mov [rsp - 24], rdx
    mov [rsp - 32], rsi
    mov [rsp - 40], rdi
    mov [rsp - 48], r11
    lahf
    seto al
.endm
    # For code without an unwind table. A fiber starts in such code, at the very top of its stack, where nothing can be read.
    sampler_save
    lea edx, [rsp + 136]
    and edx, 4095
    jnz .Lread
    jmp .Lhash
    .org .Lhome + {count_at}, 0xcc
    sampler_save
.purgem sampler_save
.Lread:
    mov rdx, [rsp + 136]                # the function's return address
.Lhash:
    mov rdi, [rsp]                      # the key
    mov rsi, [rip + .Lhome]
    imul r11d, edi, 0x2545f491
    add r11d, edx
    imul r11d, r11d, 0x61c88647
    shr r11d, 32 - {index_bits}
    mov rcx, rsp                        # Threads have different stacks, and so mostly different slots.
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
    cmp [rcx + {stack}], rsp            # No two threads have one stack pointer, so this counter needs no lock.
    jne .Lshared
.Lbump:
    inc qword ptr [rcx + {own_count}]
.Lcounted:
    add al, 0x7f
    sahf
    mov rax, [rsp - 8]
    mov rcx, [rsp - 16]
    mov rdx, [rsp - 24]
    mov rsi, [rsp - 32]
    mov rdi, [rsp - 40]
    mov r11, [rsp - 48]
    ret 128
.Lshared:
    lock inc qword ptr [rcx + {count}]
    jmp .Lcounted
.Lnext:
    mov ecx, [rcx + {next}]
    test ecx, ecx
    jnz .Lprobe

    # A new slot. Nothing waits, so signal handlers can count too. Losing a race for the index only wastes a slot.
    cmp dword ptr [rsi + {pid}], 0
    jne .Lclaim
    mov [rsp - 56], rax
    mov [rsp - 64], r11
    mov eax, 39                         # getpid
    syscall
    mov [rsi + {pid}], eax
    mov rax, [rsp - 56]
    mov r11, [rsp - 64]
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
    jmp .Lcounted
.Lcounting_end:

# The agent: connects to the recorder, and makes the system calls that it asks for until it hangs up.
# Without a recorder it returns at once. A hook steps over the red zone, pushes its reason and calls it.
    .long .Lagent_end - .Lsocket_name
.Lsocket_name:  .fill {socket_name_size}, 1, 0
.Lrecorder_uid: .long 0
.Lconnect:
    pushfq
    .irp register, rax, rbx, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    push \register
    .endr
    sub rsp, {message_size} + 8
    mov qword ptr [rsp], -1             # rt_sigprocmask(SIG_BLOCK, all, &old)
    xor edi, edi
    mov rsi, rsp
    lea rdx, [rsp + {message_size}]
    mov r10d, 8
    mov eax, 14
    syscall
    mov edi, 1                          # socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)
    mov esi, 0x80005
    xor edx, edx
    mov eax, 41
    syscall
    mov ebx, eax
    test eax, eax
    js .Lunblock
    mov edi, ebx                        # connect
    lea rsi, [rip + .Lsocket_name]
    mov edx, {socket_name_size}
    mov eax, 42
    syscall
    test eax, eax
    js .Lclose
    mov esi, 1                          # getsockopt(SOL_SOCKET, SO_PEERCRED): anyone can take over a dead recorder's name.
    mov edx, 17
    mov r10, rsp
    lea r8, [rsp + 16]
    mov dword ptr [r8], 12
    mov eax, 55
    syscall
    mov eax, [rsp + 4]
    cmp eax, [rip + .Lrecorder_uid]
    jne .Lclose
    mov eax, 186                        # gettid
    syscall
    mov [rsp + 8], rax                  # The greeting: reason, thread, socket, this buffer, the agent.
    mov [rsp + 16], rbx
    mov [rsp + 24], rsp
    lea rax, [rip + .Lsocket_name]
    mov [rsp + 32], rax
    mov rax, [rsp + {message_size} + 104]
.Lanswer:
    mov [rsp], rax
    mov edi, ebx                        # sendto(MSG_NOSIGNAL)
    mov rsi, rsp
    mov edx, {message_size}
    mov r10d, 0x4000
    xor r8d, r8d
    xor r9d, r9d
    mov eax, 44
    syscall
    xor eax, eax                        # read
    syscall
    cmp rax, rdx
    jne .Lclose
    mov rax, [rsp]
    mov rdi, [rsp + 8]
    mov rsi, [rsp + 16]
    mov rdx, [rsp + 24]
    mov r10, [rsp + 32]
    mov r8, [rsp + 40]
    mov r9, [rsp + 48]
    syscall
    jmp .Lanswer
.Lclose:
    mov edi, ebx
    mov eax, 3
    syscall
.Lunblock:
    mov edi, 2                          # rt_sigprocmask(SIG_SETMASK, &old, NULL)
    lea rsi, [rsp + {message_size}]
    xor edx, edx
    mov r10d, 8
    mov eax, 14
    syscall
    add rsp, {message_size} + 8
    .irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rbx, rax
    pop \register
    .endr
    popfq
    ret 136

    # The bootstrap ends here, ready to put the program's entry back, with that entry in rbx.
.Lstart:
    syscall
    lea rsp, [rsp - 128]
    push {starting}
    call .Lconnect
    push rbx
    .irp register, eax, ebx, ecx, edx, esi, edi, r8d, r9d, r10d, r11d
    xor \register, \register
    .endr
    ret
.Lagent_end:

# The bootstrap: written over a new program's entry, with the agent on the stack. It copies the agent to a page of its
# own, and then the program's code is put back by dropping our private copy of it. No step needs the recorder alive.
    .long .Lbootstrap_end - .Lgive_up
.Lgive_up:
    syscall
.Lentry:
    xor edi, edi                        # mmap(NULL, 4096, read | write | execute, private | anonymous, -1, 0)
    mov esi, 4096
    lea edx, [rdi + 7]
    lea r10d, [rdi + 0x22]
    lea r8, [rdi - 1]
    xor r9d, r9d
    lea eax, [rdi + 9]
    syscall
    lea rbx, [rip + .Lentry]
    lea r8, [rbx - 2]
    test rax, rax
    js .Lrestore
    mov rdi, rax
    lea rsi, [rsp - {scratch}]
    mov ecx, offset .Lagent_length
    rep movsb
    lea r8, [rax + .Lstart_offset]
.Lrestore:
    lea rdi, [rbx - 2]                  # madvise(MADV_DONTNEED)
    and rdi, -4096
    lea rsi, [rip + .Lbootstrap_end]
    sub rsi, rdi
    mov edx, 4
    mov eax, 28
    jmp r8
.Lbootstrap_end:
.set .Lagent_length, .Lagent_end - .Lsocket_name
.set .Lstart_offset, .Lstart - .Lsocket_name

    .org sampler_routines + {size}
.popsection
