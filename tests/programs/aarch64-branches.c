/* aarch64-branches PROGRAM: emulate a freestanding AArch64 program from its entry until that returns, and
 * print each taken branch as "FROM TO" in hex. Build it with -lunicorn. */
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <unicorn/unicorn.h>

enum { MEMORY = 16 << 20, FINISH = 0x1000, LARGEST_FILE = 1 << 20 };

static void check(uc_err error) {
    if (error) {
        fprintf(stderr, "aarch64-branches: %s\n", uc_strerror(error));
        exit(1);
    }
}

static void on_instruction(uc_engine *uc, uint64_t address, uint32_t size, void *data) {
    static uint64_t previous;
    if (previous && address != previous + 4)
        printf("%lx %lx\n", previous, address);
    previous = address;
}

int main(int count, char **arguments) {
    static _Alignas(8) char image[LARGEST_FILE];
    FILE *file = count == 2 ? fopen(arguments[1], "r") : NULL;
    if (!file || fread(image, 1, sizeof image, file) < sizeof(Elf64_Ehdr))
        return fputs("usage: aarch64-branches PROGRAM\n", stderr), 2;

    uc_engine *uc;
    check(uc_open(UC_ARCH_ARM64, UC_MODE_ARM, &uc));
    check(uc_mem_map(uc, 0, MEMORY, UC_PROT_ALL));
    Elf64_Ehdr *header = (Elf64_Ehdr *)image;
    Elf64_Phdr *segments = (Elf64_Phdr *)(image + header->e_phoff);
    for (Elf64_Phdr *segment = segments; segment < segments + header->e_phnum; segment++)
        if (segment->p_type == PT_LOAD)
            check(uc_mem_write(uc, segment->p_vaddr, image + segment->p_offset, segment->p_filesz));
    check(uc_reg_write(uc, UC_ARM64_REG_SP, &(uint64_t){MEMORY}));
    check(uc_reg_write(uc, UC_ARM64_REG_LR, &(uint64_t){FINISH}));
    check(uc_reg_write(uc, UC_ARM64_REG_CPACR_EL1, &(uint64_t){3 << 20})); /* allow vector instructions */

    uc_hook hook;
    check(uc_hook_add(uc, &hook, UC_HOOK_CODE, on_instruction, NULL, 1, 0));
    check(uc_emu_start(uc, header->e_entry, FINISH, 0, 0));
    return 0;
}
