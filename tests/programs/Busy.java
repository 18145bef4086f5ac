import java.util.HashMap;

/** Allocates, compiles and takes null-pointer traps until its input ends. Exits with 42 if every sum was right. */
public class Busy {
    static long sum(int count) {
        HashMap<Integer, String> table = new HashMap<>();
        long total = 0;
        for (int i = 0; i < count; i++) table.put(i, Integer.toString(i));
        for (int i = 0; i <= count; i++) {
            try {
                total += table.get(i).length();
            } catch (NullPointerException missing) {
                total++;
            }
        }
        return total;
    }

    public static void main(String[] arguments) throws Exception {
        new Thread(() -> {
            while (sum(10000) == 38891) {}
            System.exit(1);
        }).start();
        System.out.println("ready");
        System.in.read();
        System.exit(42);
    }
}
