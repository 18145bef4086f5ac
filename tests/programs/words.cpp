// The standard library's containers and algorithms, whose hot loops lie many inlined calls deep.
#include <algorithm>
#include <map>
#include <string>
#include <vector>

volatile long sink;

class Index {
public:
    void add(const std::string &word) {
        counts[word]++;
    }
    __attribute__((noinline)) long count(const std::string &word) const {
        auto found = counts.find(word);
        return found == counts.end() ? 0 : found->second;
    }

private:
    std::map<std::string, long> counts;
};

// The first argument is the number of turns, in eights.
int main(int count, char **arguments) {
    Index index;
    std::vector<std::string> words;
    for (unsigned word = 0; word < 300; word++) {
        words.push_back(std::to_string(word * 2654435761u % 1000));
        if (word % 4 != 0)
            index.add(words.back());
    }
    for (long turn = std::stol(arguments[count - 1]) * 8; turn > 0; turn--) {
        std::vector<long> counts;
        for (const auto &word : words)
            counts.push_back(index.count(word) * (word[0] + turn) % 101);
        sink = *std::max_element(counts.begin(), counts.end(), [](long one, long other) { return one > other; });
    }
    return 0;
}
