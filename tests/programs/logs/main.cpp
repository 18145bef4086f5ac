// logs SCRIPT [REPEAT]: makes up a web server's JSON log, runs queries on it, and prints a hash of the results.
//
// It has the shape of everyday C++: virtual calls, variants, strings, maps, sorting and regular expressions.
// The script has one command a line:
//
//   load SEED RECORDS            replaces the log
//   count CONDITION
//   group KEY, VALUE, CONDITION  the median and the sum of VALUE for each KEY
//   top VALUE, CONDITION         the records with the largest VALUE, as JSON
//   sessions KEY, CONDITION      the commonest pairs of consecutive paths within each KEY
#include <algorithm>
#include <charconv>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <numeric>
#include <regex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

struct Value;
using Array = std::vector<Value>;
using Object = std::map<std::string, Value, std::less<>>;

struct Value {
    std::variant<std::monostate, bool, int64_t, std::string, std::shared_ptr<Array>, std::shared_ptr<Object>> data;

    const Array *array() const {
        auto *shared = std::get_if<std::shared_ptr<Array>>(&data);
        return shared ? shared->get() : nullptr;
    }

    const Object *object() const {
        auto *shared = std::get_if<std::shared_ptr<Object>>(&data);
        return shared ? shared->get() : nullptr;
    }

    int64_t number() const {
        if (auto *number = std::get_if<int64_t>(&data)) return *number;
        if (auto *flag = std::get_if<bool>(&data)) return *flag;
        if (auto *text = std::get_if<std::string>(&data)) return text->size();
        return array() ? array()->size() : 0;
    }
};

void write_json(const Value &value, std::string &out) {
    if (auto *text = std::get_if<std::string>(&value.data)) {
        out += '"';
        for (char c : *text) {
            if (c == '"' || c == '\\') out += '\\';
            out += c;
        }
        out += '"';
    } else if (auto *number = std::get_if<int64_t>(&value.data)) {
        out += std::to_string(*number);
    } else if (auto *flag = std::get_if<bool>(&value.data)) {
        out += *flag ? "true" : "false";
    } else if (auto *array = value.array()) {
        out += '[';
        for (auto &item : *array) {
            if (out.back() != '[') out += ',';
            write_json(item, out);
        }
        out += ']';
    } else if (auto *object = value.object()) {
        out += '{';
        for (auto &[key, item] : *object) {
            out += (out.back() == '{' ? "\"" : ", \"") + key + "\": ";
            write_json(item, out);
        }
        out += '}';
    } else {
        out += "null";
    }
}

std::string to_text(const Value &value) {
    if (auto *text = std::get_if<std::string>(&value.data)) return *text;
    std::string out;
    write_json(value, out);
    return out;
}

// The tokens that JSON and queries share.
class Scanner {
public:
    explicit Scanner(std::string_view text) : rest(text) {}

    char peek() {
        while (!rest.empty() && rest.front() == ' ') rest.remove_prefix(1);
        return rest.empty() ? 0 : rest.front();
    }

    bool accept(std::string_view token) {
        if (peek() != token.front() || rest.substr(0, token.size()) != token) return false;
        rest.remove_prefix(token.size());
        return true;
    }

    void expect(std::string_view token) {
        if (!accept(token)) throw std::runtime_error("expected " + std::string(token) + " at " + std::string(rest));
    }

    std::string word() {
        std::string word;
        for (peek(); !rest.empty() && rest.front() >= 'a' && rest.front() <= 'z'; rest.remove_prefix(1))
            word += rest.front();
        return word;
    }

    std::string quoted() {
        std::string text;
        for (expect("\""); !rest.empty() && rest.front() != '"'; rest.remove_prefix(1)) {
            if (rest.front() == '\\' && rest.size() > 1) rest.remove_prefix(1);
            text += rest.front();
        }
        expect("\"");
        return text;
    }

    int64_t number() {
        int64_t number = 0;
        peek();
        auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
        if (error != std::errc()) throw std::runtime_error("expected a number at " + std::string(rest));
        rest.remove_prefix(end - rest.data());
        return number;
    }

    Value json() {
        if (peek() == '"') return {quoted()};
        if (accept("{")) {
            auto object = std::make_shared<Object>();
            for (; !accept("}"); accept(",")) {
                std::string key = quoted();
                expect(":");
                object->emplace(std::move(key), json());
            }
            return {std::move(object)};
        }
        if (accept("[")) {
            auto array = std::make_shared<Array>();
            for (; !accept("]"); accept(",")) array->push_back(json());
            return {std::move(array)};
        }
        if (accept("true")) return {true};
        if (accept("false")) return {false};
        if (accept("null")) return {};
        return {number()};
    }

private:
    std::string_view rest;
};

struct Expression {
    virtual ~Expression() = default;
    virtual Value evaluate(const Value &record) const = 0;
};
using Node = std::unique_ptr<Expression>;

struct Literal : Expression {
    Value value;
    explicit Literal(Value value) : value(std::move(value)) {}
    Value evaluate(const Value &) const override { return value; }
};

struct Field : Expression {
    std::vector<std::string> path;
    Value evaluate(const Value &record) const override {
        const Value *value = &record;
        for (auto &key : path) {
            auto *object = value->object();
            if (!object) return {};
            auto found = object->find(key);
            if (found == object->end()) return {};
            value = &found->second;
        }
        return *value;
    }
};

struct Match : Expression {
    Node subject;
    std::regex pattern;
    Match(Node subject, const std::string &pattern) : subject(std::move(subject)), pattern(pattern) {}
    Value evaluate(const Value &record) const override {
        return {std::regex_search(to_text(subject->evaluate(record)), pattern)};
    }
};

struct Operation : Expression {
    char symbol;
    Node left, right;
    Operation(char symbol, Node left, Node right) : symbol(symbol), left(std::move(left)), right(std::move(right)) {}

    Value evaluate(const Value &record) const override {
        Value a = left->evaluate(record);
        if (symbol == '&' && !a.number()) return {false};
        if (symbol == '|' && a.number()) return {true};
        Value b = right->evaluate(record);
        switch (symbol) {
        case '=': return {a.data == b.data};
        case '<': return {a.data < b.data};
        case '>': return {b.data < a.data};
        case '+':
            if (std::holds_alternative<std::string>(a.data)) return {to_text(a) + to_text(b)};
            return {a.number() + b.number()};
        case '-': return {a.number() - b.number()};
        case '*': return {a.number() * b.number()};
        case '/': return b.number() ? Value{a.number() / b.number()} : Value{};
        case '@': {
            auto equal = [&](const Value &item) { return item.data == a.data; };
            return {b.array() && std::any_of(b.array()->begin(), b.array()->end(), equal)};
        }
        default: return {b.number() != 0};
        }
    }
};

Node parse_expression(Scanner &in, size_t level = 0);

Node parse_operand(Scanner &in) {
    if (in.accept("(")) {
        Node inner = parse_expression(in);
        in.expect(")");
        return inner;
    }
    if (in.peek() != '.') return std::make_unique<Literal>(in.json());
    auto field = std::make_unique<Field>();
    while (in.accept(".")) field->path.push_back(in.word());
    if (in.accept("~")) return std::make_unique<Match>(std::move(field), in.quoted());
    return field;
}

Node parse_expression(Scanner &in, size_t level) {
    static const std::vector<std::string> by_precedence = {"|", "&", "=<>@", "+-", "*/"};
    if (level == by_precedence.size()) return parse_operand(in);
    Node left = parse_expression(in, level + 1);
    for (char symbol; by_precedence[level].find(symbol = in.peek()) != std::string::npos;) {
        in.expect({&symbol, 1});
        left = std::make_unique<Operation>(symbol, std::move(left), parse_expression(in, level + 1));
    }
    return left;
}

class Generator {
public:
    explicit Generator(uint64_t seed) : state(seed) {}

    std::string record() {
        static const char *areas[] = {"api/items", "api/users", "static/img", "search", "cart", "admin/jobs"};
        static const char *agents[] = {"Mozilla/5.0 (X11; Linux) Firefox/128", "curl/8.5", "bot \\\"crawler\\\" 2"};
        static const char *tags[] = {"cached", "mobile", "retry", "beta", "slow"};
        static const int statuses[] = {200, 304, 404, 302, 500};
        std::string line = "{\"time\": " + std::to_string(time += below(40));
        line += ", \"path\": \"/" + std::string(areas[skewed(6)]) + "/" + std::to_string(skewed(300)) + "\"";
        line += ", \"status\": " + std::to_string(statuses[skewed(5)]);
        line += ", \"bytes\": " + std::to_string(skewed(90000)) + ", \"millis\": " + std::to_string(skewed(2000));
        line += ", \"client\": {\"agent\": \"" + std::string(agents[skewed(3)]) + "\", \"user\": ";
        line += below(5) ? "\"user" + std::to_string(skewed(3000)) + "\"" : "null";
        line += std::string(", \"secure\": ") + (below(8) ? "true" : "false") + "}, \"tags\": [";
        for (uint64_t n = below(4); n > 0; n--) line += "\"" + std::string(tags[skewed(5)]) + (n > 1 ? "\", " : "\"");
        return line + "]}";
    }

private:
    uint64_t below(uint64_t limit) {
        state = state * 6364136223846793005 + 1442695040888963407;
        return (state >> 33) % limit;
    }
    uint64_t skewed(uint64_t limit) { return below(below(limit) + 1); }
    uint64_t state, time = 0;
};

class Log {
public:
    // Carries out one command, and returns what it would print.
    std::string run(std::string_view line) {
        Scanner in(line);
        std::string command = in.word();
        if (command == "load") return load(in);
        std::vector<Node> arguments;
        do arguments.push_back(parse_expression(in));
        while (in.accept(","));
        Rows rows;
        for (auto &record : records)
            if (arguments.back()->evaluate(record).number()) rows.push_back(&record);
        if (command == "count") return std::to_string(rows.size());
        if (command == "group") return group(rows, *arguments.at(0), *arguments.at(1));
        if (command == "top") return top(rows, *arguments.at(0));
        if (command == "sessions") return sessions(rows, *arguments.at(0));
        throw std::runtime_error("unknown command " + command);
    }

private:
    using Rows = std::vector<const Value *>;

    std::string load(Scanner &in) {
        Generator generator(in.number());
        records.clear();
        for (int64_t n = in.number(); n > 0; n--) records.push_back(Scanner(generator.record()).json());
        return "";
    }

    static std::string group(const Rows &rows, const Expression &key, const Expression &value) {
        std::map<std::string, std::vector<int64_t>> groups;
        for (auto *row : rows) groups[to_text(key.evaluate(*row))].push_back(value.evaluate(*row).number());
        std::string out;
        for (auto &[name, numbers] : groups) {
            std::sort(numbers.begin(), numbers.end());
            out += name + " " + std::to_string(numbers[numbers.size() / 2]) + " ";
            out += std::to_string(std::accumulate(numbers.begin(), numbers.end(), int64_t{0})) + "\n";
        }
        return out;
    }

    static std::string top(Rows &rows, const Expression &value) {
        std::stable_sort(rows.begin(), rows.end(), [&](auto *a, auto *b) {
            return value.evaluate(*b).data < value.evaluate(*a).data;
        });
        std::string out;
        for (size_t i = 0; i < rows.size() / 2; i++) write_json(*rows[i], out);
        return out;
    }

    static std::string sessions(const Rows &rows, const Expression &key) {
        std::unordered_map<std::string, std::string> last_path;
        std::unordered_map<std::string, int> steps;
        for (auto *row : rows) {
            std::string path = to_text(row->object()->at("path")), &last = last_path[to_text(key.evaluate(*row))];
            if (!last.empty()) steps[last + " " + path]++;
            last = std::move(path);
        }
        std::vector<std::pair<int, std::string>> ranked;
        for (auto &[step, count] : steps) ranked.emplace_back(-count, step);
        std::sort(ranked.begin(), ranked.end());
        std::string out;
        for (size_t i = 0; i < ranked.size() && i < 100; i++) out += ranked[i].second + "\n";
        return out;
    }

    Array records;
};

int main(int argc, char **argv) try {
    if (argc < 2) throw std::runtime_error("usage: logs SCRIPT [REPEAT]");
    uint64_t hash = 5381;
    for (int repeat = argc > 2 ? std::stoi(argv[2]) : 1; repeat > 0; repeat--) {
        std::ifstream script(argv[1]);
        if (!script) throw std::runtime_error(std::string("cannot read ") + argv[1]);
        Log log;
        for (std::string line; std::getline(script, line);)
            for (char c : log.run(line)) hash = hash * 33 + c;
    }
    std::cout << std::hex << hash << '\n';
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
