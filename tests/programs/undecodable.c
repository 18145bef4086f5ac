/* Spends its time in a function that holds a byte which is no x86-64 instruction. */
__attribute__((noinline)) unsigned long spin(unsigned long x) {
    __asm__ volatile("jmp 1f; .byte 0x06; 1:");
    for (int i = 0; i < 200000000; i++)
        x = (x ^ (x >> 29)) * 0x9e3779b97f4a7c15;
    return x;
}

int main(int argc, char **argv) { return spin(argc) == 0; }
