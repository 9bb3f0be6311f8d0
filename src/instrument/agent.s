# The agent, and the bootstrap that brings it into a new program. `sampler/calls/confinement.rs`
# has to list every system call that they make.
.pushsection .rodata.sampler_routines, "a"

# Connects to the recorder, and makes the system calls that it asks for until it hangs up. Without
# a recorder it returns at once. It takes a reason in ecx and the hook's frame in rdi, and changes
# the registers that the hook has saved. It returns what is forbidden under a new seccomp filter:
# everything, unless the recorder has stored something else after the message.
    .long .Lagent_end - .Lsocket_name
.Lsocket_name:  .fill {socket_name_size}, 1, 0
.Lrecorder_uid: .long 0
.Ltalk:
    push rbx
    push r8
    push r9
    push {no_talking} + {no_getpid}
    sub rsp, {message_size}
    mov [rsp + 72], rcx
    mov rax, [rdi - 8]                  # The greeting ends with the system call that is hooked.
    mov [rsp + 40], rax
    mov rax, [rdi - 40]
    mov [rsp + 48], rax
    mov rax, [rdi - 32]
    mov [rsp + 56], rax
    mov rax, [rdi - 24]
    mov [rsp + 64], rax
    mov edi, 1                          # socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)
    mov esi, 0x80005
    xor edx, edx
    mov eax, 41
    syscall
    mov ebx, eax
    test eax, eax
    js .Lhung_up
    mov edi, ebx                        # connect
    lea rsi, [rip + .Lsocket_name]
    mov edx, {socket_name_size}
    mov eax, 42
    syscall
    test eax, eax
    js .Lclose
    mov esi, 1                          # getsockopt(SOL_SOCKET, SO_PEERCRED): anyone can take over
    mov edx, 17                         # a dead recorder's name.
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
    mov [rsp + 8], rax                  # It starts with reason, thread, socket, buffer and agent.
    mov [rsp + 16], rbx
    mov [rsp + 24], rsp
    lea rax, [rip + .Lsocket_name]
    mov [rsp + 32], rax
    mov rax, [rsp + 72]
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
.Lhung_up:
    add rsp, {message_size}
    pop rax
    pop r9
    pop r8
    pop rbx
    ret

    # The bootstrap ends here, ready to put the program's entry back, with that entry in rbx. A new
    # program has no signal handlers, so there is nothing to block.
.Lstart:
    syscall
    mov ecx, {starting}
    mov rdi, rsp
    call .Ltalk
    push rbx
    .irp register, eax, ebx, ecx, edx, esi, edi, r8d, r9d, r10d, r11d
    xor \register, \register
    .endr
    ret
    .org .Lsocket_name + {signals_at}, 0xcc
.Lagent_end:

# The bootstrap: written over a new program's entry, with the agent on the stack. It copies the
# agent to a page of its own, and then the program's code is put back by dropping our private copy
# of it. No step needs the recorder alive.
    .long .Lbootstrap_end - .Lgive_up
.Lgive_up:
    syscall
.Lentry:
    xor edi, edi                        # mmap(NULL, 4096, rwx, private | anonymous, -1, 0)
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
.popsection
