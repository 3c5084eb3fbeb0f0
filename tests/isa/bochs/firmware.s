# A 64 KiB ROM that runs one static Linux program from the disk, in ring 0. Linux itself cannot
# enable AMX on Bochs. Output goes to port 0xE9, and ends with "#exit NN" or "#trap NN", in hex.

# The disk is a copy of memory from IMAGE on, and machines.py writes it. Its first page holds the
# program's initial stack, and ends with these fields.
IMAGE = 0x3FF000
SECTORS = IMAGE + 0xFE0
ENTRY = IMAGE + 0xFE8
AMX_ANSWER = IMAGE + 0xFF0      # what the request for permission returns
AMX_GRANTED = IMAGE + 0xFF8     # the permissions that are reported afterwards

ROM = 0xF0000
PAGE_TABLES = 0x1000
IDT = 0x4000
HEAP_TOP = 0x5000
SAVED_STACK = 0x5008
TSS = 0x5100
OWN_STACK = 0x8000
XSAVE_AREA = 0x8000
GDT = 0xC000
HEAP = 0x2000000
MEMORY_END = 0x10000000

        .code16
start:  cli
        lgdtl %cs:gdt_pointer
        mov $0x11, %eax
        mov %eax, %cr0
        ljmpl $0x08, $protected_mode + ROM

        .code32
protected_mode:
        mov $0x10, %eax
        mov %eax, %ds
        mov %eax, %es
        mov %eax, %ss
        # Map all memory to itself, in 2 MiB pages.
        movl $PAGE_TABLES + 0x1003, PAGE_TABLES
        movl $PAGE_TABLES + 0x2003, PAGE_TABLES + 0x1000
        mov $PAGE_TABLES + 0x2000, %edi
        mov $0x83, %eax
1:      mov %eax, (%edi)
        add $8, %edi
        add $0x200000, %eax
        cmp $MEMORY_END, %eax
        jb 1b
        mov $PAGE_TABLES, %eax
        mov %eax, %cr3
        mov $0x40620, %eax              # PAE, SSE and XSAVE
        mov %eax, %cr4
        mov $0xC0000080, %ecx           # EFER: long mode and SYSCALL
        rdmsr
        or $0x101, %eax
        wrmsr
        mov $0x80000033, %eax           # paging and the FPU
        mov %eax, %cr0
        ljmp $0x18, $long_mode + ROM

        .code64
long_mode:
        mov $OWN_STACK, %esp
        fninit
        mov $0xD, %eax                  # enable what the CPU has of AVX, AVX-512 and AMX
        xor %ecx, %ecx
        cpuid
        and $0x600E7, %eax
        xor %ecx, %ecx
        xor %edx, %edx
        xsetbv

        mov $0xC0000082, %ecx           # LSTAR
        mov $system_call + ROM, %eax
        wrmsr
        dec %ecx                        # STAR
        xor %eax, %eax
        mov $0x18, %edx
        wrmsr

        # Traps get their own stack too. LTR writes to the descriptor, so that must be in RAM.
        mov $gdt + ROM, %esi
        mov $GDT, %edi
        mov $7, %ecx
        rep movsq
        lgdt gdt_copy_pointer + ROM
        movq $OWN_STACK, TSS + 36
        mov $0x28, %eax
        ltr %ax

        mov $IDT, %edi
        mov $traps, %eax
1:      mov %ax, (%rdi)
        movl $0x8E010018, 2(%rdi)       # an interrupt gate, on that stack
        movw $ROM >> 16, 6(%rdi)
        add $16, %edi
        add $8, %eax
        cmp $IDT + 32 * 16, %edi
        jb 1b
        movw $invalid_opcode, IDT + 6 * 16
        lidt idt_pointer + ROM

        movq $HEAP, HEAP_TOP
        mov $IMAGE, %edi
        xor %ebx, %ebx
1:      call read_sector
        inc %ebx
        cmp $8, %ebx
        jb 1b
        cmp SECTORS, %ebx
        jb 1b
        mov $IMAGE, %esp
        xor %edx, %edx                  # no function to call at exit
        jmp *ENTRY

# Reads sector %ebx of the first ATA disk to %rdi, which it advances.
read_sector:
        mov %ebx, %eax
        or $0xE0000000, %eax            # by logical address
        shl $8, %rax
        mov $1, %al                     # one sector
        mov $0x1F2, %edx
1:      out %al, %dx
        shr $8, %rax
        inc %edx
        cmp $0x1F7, %edx
        jb 1b
        mov $0x20, %al
        out %al, %dx
1:      in %dx, %al
        and $0x88, %al
        cmp $0x08, %al                  # not busy, and has data
        jne 1b
        mov $0x1F0, %edx
        mov $256, %ecx
        rep insw
        ret

system_call:
        mov %rsp, SAVED_STACK           # the program's own stack has a red zone
        mov $OWN_STACK, %esp
        push %rcx
        push %rdx
        push %rsi
        push %r11
        call dispatch
        popf
        pop %rsi
        pop %rdx
        pop %rcx
        mov SAVED_STACK, %rsp
        jmp *%rcx

dispatch:
        cmp $1, %eax
        je write
        cmp $9, %eax
        je mmap
        cmp $10, %eax                   # mprotect, so guard pages do not guard here
        je succeed
        cmp $11, %eax                   # munmap
        je succeed
        cmp $158, %eax
        je arch_prctl
        cmp $202, %eax                  # futex: there is no thread to wake
        je succeed
        cmp $231, %eax
        je exit
unknown:
        mov $-38, %rax                  # ENOSYS
        ret
succeed:
        xor %eax, %eax
        ret

write:  mov %rdx, %rax
        mov %rdx, %rcx
        mov $0xE9, %edx
        rep outsb
        ret

# Memory is never handed out twice, so it is still zero.
mmap:   mov HEAP_TOP, %rax
        lea 0xFFF(%rax, %rsi), %rdx
        and $-0x1000, %rdx
        cmp $MEMORY_END, %rdx
        ja 1f
        mov %rdx, HEAP_TOP
        ret
1:      mov $-12, %rax                  # ENOMEM
        ret

arch_prctl:
        cmp $0x1002, %edi
        je set_thread_pointer
        cmp $0x1022, %edi
        je read_permissions
        cmp $0x1023, %edi
        jne unknown
        cmp $18, %rsi                   # tile data
        jne unknown
        mov AMX_ANSWER, %rax
        ret
read_permissions:
        mov AMX_GRANTED, %rax
        mov %rax, (%rsi)
        jmp succeed
set_thread_pointer:
        mov $0xC0000100, %ecx
        mov %esi, %eax
        mov %rsi, %rdx
        shr $32, %rdx
        wrmsr
        jmp succeed

# Bochs 3.0 raises #UD for every STTILECFG. This does its work by way of XSAVE, for the operand
# (%reg). Any other instruction is a real fault.
invalid_opcode:
        .irp register, r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rbp
        push %\register
        .endr
        push 14 * 8(%rsp)               # the program's %rsp
        .irp register, rbx, rdx, rcx, rax
        push %\register
        .endr
        mov 16 * 8(%rsp), %r8           # the instruction
        mov (%r8), %eax
        or $0x2000, %eax                # either half of the registers
        mov $6, %edi
        cmp $0x4979E2C4, %eax
        jne trap
        movzbl 4(%r8), %eax             # ModRM
        lea 5(%r8), %r9
        cmp $0x45, %al                  # 0(%rbp) and 0(%r13) take a displacement,
        je 1f
        cmp $7, %al
        ja trap
        cmp $4, %al                     # and (%rsp) and (%r12) a SIB byte
        jne 2f
1:      inc %r9
2:      mov %r9, 16 * 8(%rsp)
        and $7, %eax
        testb $0x20, 1(%r8)
        jnz 1f
        add $8, %eax
1:      mov (%rsp, %rax, 8), %rdi
        mov $0x20000, %eax              # the tile configuration alone
        xor %edx, %edx
        xsave XSAVE_AREA
        mov $0xD, %eax
        mov $17, %ecx
        cpuid
        lea XSAVE_AREA(%rbx), %esi
        mov $64, %ecx
        rep movsb
        .irp tile, 0, 1, 2, 3, 4, 5, 6, 7       # and its XSAVE swaps rows with widths
        mov 2 * \tile - 48(%rdi), %al
        xchg %al, \tile - 16(%rdi)
        mov %al, 2 * \tile - 48(%rdi)
        .endr
        .irp register, rax, rcx, rdx, rbx, rbp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
        pop %\register
        .endr
        iretq

        .balign 8
traps:
        vector = 0
        .rept 32
        mov $vector, %dil
        jmp trap
        .balign 8
        vector = vector + 1
        .endr

trap:   mov $trap_text + ROM, %esi
        jmp 1f
exit:   mov $exit_text + ROM, %esi
1:      mov $0xE9, %edx
        mov $7, %ecx
        rep outsb
        .rept 2
        rol $4, %dil
        mov %edi, %eax
        and $15, %eax
        mov digits + ROM(%rax), %al
        out %al, %dx
        .endr
        mov $'\n', %al
        out %al, %dx
        mov $shutdown_text + ROM, %esi
        mov $0x8900, %edx
        mov $8, %ecx
        rep outsb
        hlt

digits: .ascii "0123456789abcdef"
exit_text:
        .ascii "\n#exit "
trap_text:
        .ascii "\n#trap "
shutdown_text:
        .ascii "Shutdown"

        .balign 8
gdt:    .quad 0
        .quad 0x00CF9B000000FFFF        # 0x08: 32-bit code
        .quad 0x00CF93000000FFFF        # 0x10: data
        .quad 0x00AF9B000000FFFF        # 0x18: 64-bit code
        .quad 0x00CF93000000FFFF        # 0x20: the stack, as SYSCALL sets it
        .quad 0x0000890000000067 + (TSS << 16), 0  # 0x28: the task state
gdt_copy_pointer:
        .word 7 * 8 - 1
        .quad GDT
gdt_pointer:
        .word 4 * 8 - 1
        .long gdt + ROM
idt_pointer:
        .word 32 * 16 - 1
        .quad IDT

        .org 0xFFF0                     # the CPU starts here
        .code16
        ljmp $ROM >> 4, $start
        .org 0x10000
