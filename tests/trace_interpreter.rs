//! The interpreter against the CPU: each trace is made first, and the thread is then single-stepped along it.
#![cfg(target_arch = "x86_64")]

mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use afdo_live::address::{Branch, RuntimeAddress, Tid};
use afdo_live::trace::End;
use afdo_live::trace::x86::{Interpreter, Outcome, Registers};
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, OpKind, Register};
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use support::{CLANG, CLANG_FLAGS, Running, program, project};

/// A child that this thread traces.
struct Tracee {
    pid: Pid,
    memory: File,
    interpreter: Interpreter,
    _child: Running,
}

impl Tracee {
    fn new(child: Running) -> Self {
        let pid = Pid::from_raw(child.0.id() as i32);
        let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem")).unwrap();
        Self { pid, memory, interpreter: Interpreter::default(), _child: child }
    }

    fn registers(&self) -> Registers {
        Registers::of(Tid(self.pid.as_raw() as u32)).unwrap()
    }

    /// Traces again if the code had changed, as the first trace then only refreshes the cache.
    fn trace(&mut self, length: u32) -> Option<Outcome> {
        let (tid, registers) = (Tid(self.pid.as_raw() as u32), self.registers());
        (0..3).find_map(|_| {
            self.interpreter.prepare(0);
            let outcome = self.interpreter.trace(tid, 0, &registers, length);
            self.interpreter.confirm().then_some(outcome)
        })
    }

    fn instruction_at(&self, ip: u64) -> Instruction {
        let mut bytes = [0; 15];
        let length = self.memory.read_at(&mut bytes, ip).unwrap_or(0);
        Decoder::with_ip(64, &bytes[..length], ip, DecoderOptions::NONE).decode()
    }

    /// Runs `count` instructions on the CPU. Gives their taken branches, or the signal of a fault.
    fn step(&self, count: u32) -> Result<Vec<Branch>, Signal> {
        let (mut branches, mut ip) = (Vec::new(), ptrace::getregs(self.pid).unwrap().rip);
        for _ in 0..count {
            let (from, instruction) = (ip, self.instruction_at(ip));
            // A repeated string instruction stops after each repeat.
            while {
                ptrace::step(self.pid, None).unwrap();
                match waitpid(self.pid, None).unwrap() {
                    WaitStatus::Stopped(_, Signal::SIGTRAP) => {}
                    WaitStatus::Stopped(_, signal) => return Err(signal),
                    other => panic!("the program ended: {other:?}"),
                }
                ip = ptrace::getregs(self.pid).unwrap().rip;
                ip == from && instruction.is_string_instruction()
            } {}
            if ip != instruction.next_ip() {
                branches.push(Branch { from: RuntimeAddress(from), to: RuntimeAddress(ip) });
            }
        }
        Ok(branches)
    }

    /// The interpreter's branches, less those to the next instruction, which stepping cannot see.
    fn visible_branches(&self) -> Vec<Branch> {
        let visible = |branch: &&Branch| self.instruction_at(branch.from.0).next_ip() != branch.to.0;
        self.interpreter.branches().iter().filter(visible).copied().collect()
    }
}

/// Stops `command` at many moments. Some traces are checked by stepping, and all count towards early ends.
fn agrees_with_the_cpu(command: &mut Command) {
    const STEPPED_INSTRUCTIONS: u32 = 40_000;
    let mut tracee = Tracee::new(Running::start(command.stdout(Stdio::null())));
    ptrace::seize(tracee.pid, ptrace::Options::empty()).unwrap();
    let (mut stepped, mut traces, mut early_ends) = (0, 0, BTreeMap::new());
    let mut extended = 0;
    // The loader reads the time and the CPU's features, which are not the program's doing.
    std::thread::sleep(Duration::from_millis(50));
    while stepped < STEPPED_INSTRUCTIONS || traces < 300 {
        std::thread::sleep(Duration::from_millis(1));
        ptrace::interrupt(tracee.pid).unwrap();
        waitpid(tracee.pid, None).unwrap();
        if (ptrace::getregs(tracee.pid).unwrap().orig_rax as i64) < 0 {
            let outcome = tracee.trace(1000).expect("the code does not change");
            traces += 1;
            if let Some(end) = outcome.early_end.filter(|&end| end != End::SystemCall) {
                let instruction = tracee.instruction_at(tracee.interpreter.registers().ip());
                *early_ends.entry((end, instruction.code())).or_insert(0) += 1;
            }
            if traces % 4 == 0 && stepped < STEPPED_INSTRUCTIONS {
                assert_eq!(Ok(tracee.visible_branches()), tracee.step(outcome.instructions), "{command:?}");
                assert_eq!(tracee.interpreter.registers().differences(&tracee.registers()), [""; 0]);
                stepped += outcome.instructions;
            } else if traces % 20 == 1 && outcome.early_end.is_none() {
                // The thread has gone further than the extension does, so its memory would mislead.
                let (within_pause, real) =
                    (tracee.visible_branches().len(), tracee.step(outcome.instructions + 600).unwrap());
                tracee.interpreter.extend(300);
                let foreseen = tracee.visible_branches();
                assert!(real.iter().zip(&foreseen).all(|(real, foreseen)| real == foreseen), "{command:?}");
                extended += foreseen.len() - within_pause;
            }
        }
        ptrace::cont(tracee.pid, None).unwrap();
    }
    assert!(extended > 0, "no trace of {command:?} went on after its pause");
    let early: u32 = early_ends.values().sum();
    assert!(early * 20 <= traces, "{early} of {traces} traces of {command:?} ended early: {early_ends:?}");
}

fn workload(name: &str, input: &str, compiler: &str, flags: &[&str]) -> Command {
    let mut command = Command::new(program(name, compiler, flags));
    command.arg(project(&format!("tests/programs/{name}/{input}"))).arg("100000");
    command
}

#[test]
fn follows_sqlite_built_by_clang() {
    agrees_with_the_cpu(&mut workload("sqlite", "train.sql", CLANG, CLANG_FLAGS));
}

#[test]
fn follows_lua_built_by_gcc() {
    agrees_with_the_cpu(&mut workload("lua", "train.lua", "gcc", &["-g"]));
}

#[test]
fn follows_cpp_built_by_clang() {
    agrees_with_the_cpu(&mut workload("logs", "train.txt", "clang++-22", CLANG_FLAGS));
}

#[test]
fn follows_a_program_built_by_rustc() {
    agrees_with_the_cpu(&mut workload("search", "train.txt", "rustc", &["-Ctarget-cpu=native"]));
}

#[test]
fn follows_each_family_of_glibc_functions() {
    let binary = program("library-calls", "gcc", &["-O3", "-march=native", "-pthread", "-lm"]);
    let avx512 = "-AVX512F,-AVX512VL,-AVX512BW";
    let avx = "-AVX2,-AVX,-AVX_Fast_Unaligned_Load,-FMA,-BMI2,-ERMS";
    for without in ["", avx512, &format!("{avx512},{avx}")] {
        let tunables = format!("glibc.cpu.hwcaps={without}");
        agrees_with_the_cpu(Command::new(&binary).env("GLIBC_TUNABLES", tunables).env("LD_BIND_NOW", "1"));
    }
}

const CODE: u64 = 0x1000_0000;
const DATA: u64 = 0x2000_0000;
const DATA_BYTES: usize = 8192;
const INT3: u8 = 0xcc;

/// Up to `each` random encodings of every instruction form that random bytes turn up.
fn random_instructions(random: &mut TestRng, each: usize) -> Vec<Vec<u8>> {
    let mut forms: BTreeMap<(Code, bool), Vec<Vec<u8>>> = BTreeMap::new();
    for _ in 0..each * 400_000 {
        let mut bytes = [0u8; 32];
        random.fill_bytes(&mut bytes);
        let [kind, a, b, c, d, ..] = bytes;
        let pick = |choices: &[&'static [u8]], by: u8| choices[usize::from(by) % choices.len()];
        // Most VEX and EVEX instructions are invalid unless their unused register field is all ones.
        let unused = if d & 1 == 0 { 0x78 } else { 0 };
        let mut encoding = match kind % 4 {
            0 => vec![0xc4, a & 0xe0 | (1 + a % 3), b | unused],
            1 => vec![
                0x62,
                a & 0xf0 | (1 + a % 3),
                b | 4 | unused,
                c & if d & 2 == 0 { 0x60 } else { 0xff } | 8,
            ],
            _ => [
                pick(&[&[], &[], &[], &[0x66], &[0x66], &[0xf2], &[0xf3], &[0xf0], &[0x67], &[0x65]], a),
                &[0x40 | b & 15][..usize::from(b >> 7)],
                pick(&[&[], &[0x0f], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]], c),
            ]
            .concat(),
        };
        // Small immediates and displacements are the interesting ones.
        encoding.extend(
            bytes[5..7].iter().chain(&bytes[7..20].iter().map(|byte| byte >> (d >> 5)).collect::<Vec<_>>()),
        );
        let instruction = Decoder::new(64, &encoding, DecoderOptions::NONE).decode();
        let in_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        let found = forms.entry((instruction.code(), in_memory)).or_default();
        if !instruction.is_invalid() && found.len() < each {
            found.push(encoding[..instruction.len()].to_vec());
        }
    }
    forms.into_values().flatten().collect()
}

/// Values that make carries, equal lanes, string ends and odd floats likely.
fn random_word(random: &mut TestRng, style: u64) -> u64 {
    let bits = random.next_u64();
    let small = (bits % 41) as f64 / 4.0 - 5.0;
    match style % 8 {
        0 => bits % 70,
        1 => (1u64 << (bits % 8 * 8 + 7)).wrapping_add(bits >> 62).wrapping_sub(2),
        2 => (bits % 3).wrapping_neg(),
        3 => bits & 0x0303_0303_8303_0303,
        4 => small.to_bits(),
        5 => u64::from((small as f32).to_bits()) | u64::from(((bits >> 40) as f32 / 7.0).to_bits()) << 32,
        _ => bits,
    }
}

fn fill(random: &mut TestRng, bytes: &mut [u8], style: u64) {
    for word in bytes.as_chunks_mut::<8>().0 {
        let style = if style.is_multiple_of(3) { random.next_u64() } else { style };
        word.copy_from_slice(&random_word(random, style).to_le_bytes());
    }
}

/// Gives the thread random registers, with `instruction`'s memory operand in the data pages where that is easy.
fn scramble(pid: Pid, random: &mut TestRng, instruction: &Instruction, ip: u64, style: u64) {
    let mut values: [u64; 16] = std::array::from_fn(|_| {
        let style = random.next_u64();
        random_word(random, style)
    });
    // The middle of the data, so that some operands span two pages.
    let target =
        DATA + 4096 - 64 + if random.next_u32().is_multiple_of(4) { random.next_u64() % 64 } else { 0 };
    values[4] = DATA + 4096;
    if instruction.is_string_instruction() {
        (values[1], values[6], values[7]) = (values[1] % 20, target, DATA + 3900 + values[7] % 400);
    }
    let segment_base = random.next_u64() % 2 * 128;
    let value = |register: Register, _, _| match register {
        Register::GS => Some(segment_base),
        _ => Some(if register.is_gpr() { values[register.full_register().number()] } else { 0 }),
    };
    let operand = instruction.op_kinds().position(|kind| kind == OpKind::Memory);
    let base = instruction.memory_base();
    if let Some(address) = operand.and_then(|operand| instruction.virtual_address(operand as u32, 0, value))
        && base.is_gpr()
    {
        let slot = &mut values[base.full_register().number()];
        *slot = slot.wrapping_add(target.wrapping_sub(address));
    }
    let mut r = ptrace::getregs(pid).unwrap();
    [r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi] = values[..8].try_into().unwrap();
    [r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15] = values[8..].try_into().unwrap();
    (r.rip, r.orig_rax, r.gs_base, r.eflags) =
        (ip, u64::MAX, segment_base, random.next_u64() & 0x8d5 | 0x202);
    ptrace::setregs(pid, r).unwrap();

    const NT_X86_XSTATE: usize = 0x202;
    let mut image = [0u8; 16384];
    let mut buffer = libc::iovec { iov_base: image.as_mut_ptr().cast(), iov_len: image.len() };
    // SAFETY: the kernel keeps within `buffer`, which describes `image`.
    assert_eq!(unsafe { libc::ptrace(libc::PTRACE_GETREGSET, pid, NT_X86_XSTATE, &raw mut buffer) }, 0);
    let vector_parts = image[464] & 0xe6;
    image[512] |= vector_parts;
    fill(random, &mut image[160..416], style);
    for part in [2, 5, 6, 7].into_iter().filter(|part| vector_parts >> part & 1 == 1) {
        let layout = std::arch::x86_64::__cpuid_count(0xd, part);
        fill(
            random,
            &mut image[layout.ebx as usize..][..layout.eax as usize],
            if part == 5 { 7 } else { style },
        );
    }
    let mxcsr: u32 = [0x1fa0, 0x1fa0, 0x1fa0, 0x1fa0, 0x1f80, 0x9fe0, 0x3fa0][random.next_u32() as usize % 7];
    image[24..28].copy_from_slice(&mxcsr.to_le_bytes());
    buffer.iov_base = image.as_mut_ptr().cast();
    // SAFETY: as above.
    assert_eq!(unsafe { libc::ptrace(libc::PTRACE_SETREGSET, pid, NT_X86_XSTATE, &raw mut buffer) }, 0);
}

/// Every register, flag and byte of memory that the interpreter claims to know must be what the CPU gives.
/// `TRACE_FUZZ_SEED` chooses other cases.
#[test]
fn knows_nothing_wrong_after_random_instructions() {
    // Each makes something unknown, so that the next instruction has to pass that on.
    const UNKNOWNS: [&[u8]; 5] = [
        &[0x0f, 0x31],                               // rdtsc
        &[0x66, 0x0f, 0x38, 0xdc, 0xc8],             // aesenc xmm1, xmm0
        &[0xc5, 0xfc, 0x53, 0xd0],                   // vrcpps ymm2, ymm0
        &[0xdd, 0x54, 0x24, 0xc0],                   // fst qword [rsp-64]
        &[0xc5, 0xfc, 0x53, 0xd8, 0x0f, 0x57, 0xdb], // vrcpps ymm3, ymm0; xorps xmm3, xmm3
    ];
    let seed = std::env::var("TRACE_FUZZ_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = TestRng::from_seed(RngAlgorithm::XorShift, &[seed; 16]);
    let child = Running::start(&mut Command::new(program("scratchpad", "gcc", &["-g"])));
    waitpid(Pid::from_raw(child.0.id() as i32), None).unwrap();
    let mut tracee = Tracee::new(child);

    let (mut compared, mut wrong) = (BTreeSet::new(), BTreeMap::new());
    let (mut data, mut expected) = ([0; DATA_BYTES], [0; DATA_BYTES]);
    for (case, encoding) in random_instructions(&mut random, 10).iter().enumerate() {
        let prelude = UNKNOWNS.get(random.next_u32() as usize % 25).copied().unwrap_or_default();
        // Some instructions span two pages.
        let ip = CODE + 4096 - 24 + random.next_u64() % 24;
        let instruction = Decoder::with_ip(64, encoding, ip + prelude.len() as u64, 0).decode();
        let mut code = [INT3; 512];
        code[(ip - CODE - 3840) as usize..][..prelude.len() + encoding.len()]
            .copy_from_slice(&[prelude, encoding].concat());
        tracee.memory.write_all_at(&code, CODE + 3840).unwrap();
        let style = random.next_u64();
        let near = 3840..4352;
        fill(&mut random, &mut data[near.clone()], style);
        tracee.memory.write_all_at(&data, DATA).unwrap();
        scramble(tracee.pid, &mut random, &instruction, ip, style);

        let Some(outcome) = tracee.trace(0) else { continue };
        let claims: Vec<usize> = (near.step_by(4))
            .filter(|&at| tracee.interpreter.read(DATA + at as u64, &mut expected[at..at + 4]).is_some())
            .collect();
        // The CPU may lack the instruction, or fault on an address that is misaligned or not canonical.
        let Ok(branches) = tracee.step(outcome.instructions) else { continue };
        let mut faults = tracee.interpreter.registers().differences(&tracee.registers());
        if instruction.flow_control() != FlowControl::Next && branches != tracee.visible_branches() {
            faults.push(format!("it branches {branches:?}"));
        }
        let mut real = [0; DATA_BYTES];
        tracee.memory.read_exact_at(&mut real, DATA).unwrap();
        let differs = |at: &usize| real[*at..at + 4] != expected[*at..at + 4];
        faults.extend(claims.into_iter().find(differs).map(|at| format!("the data differ at {at}")));
        if !faults.is_empty() {
            wrong.insert(
                instruction.mnemonic(),
                format!("case {case}, {prelude:02x?} {encoding:02x?}, {:?}: {faults:?}", instruction.code()),
            );
        }
        if tracee.interpreter.registers().ip() != instruction.ip() && outcome.instructions > 0 {
            compared.insert(instruction.code());
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(compared.len() > 1000, "only {} forms of instruction were compared", compared.len());
}
